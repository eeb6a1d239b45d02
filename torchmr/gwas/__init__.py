"""From GWAS files to harmonised instruments: read, check, clump, find proxies, harmonise and cache."""
