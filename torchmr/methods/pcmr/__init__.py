"""Pleiotropic clustering of Mendelian randomization. docs/pcmr.md has the formulas."""
