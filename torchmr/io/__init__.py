"""Bytes to checked tables and back: instrument tables, GWAS files and the results folder."""
