"""MR-LOVA: keep the variants that have no effect on the latent outcome. docs/lova.md has the formulas."""
