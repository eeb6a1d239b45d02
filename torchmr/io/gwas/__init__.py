"""GWAS files: their formats, the stream that reads them, and the cache."""
