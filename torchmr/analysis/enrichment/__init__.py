"""PCMR's enrichment step: the genes of each cluster's variants, and the gene sets that they favour."""
