"""Pleiotropic clustering of Mendelian randomization (Tang et al. 2025). docs/pcmr.md has the formulas."""
