"""Every default that the library and the command line share. This file imports nothing, so help stays quick."""

from typing import Final

# The methods that run when none is named. Where overlap is not known, the rows of `conditional` go last.
PAIR_METHODS: Final = ("conditional", "ivw", "egger", "weighted_median", "simple_mode", "weighted_mode")
SCAN_METHODS: Final = ("conditional", "ivw", "egger")
GROUP_METHODS: Final = ("int2mr",)
TRAIT_METHODS: Final = ("mv_ivw", "mv_egger")
STAGE_METHODS: Final = ("flowmr",)
COHORT_METHODS: Final = ("tsls",)

# Choosing instruments.
P: Final = 5e-8
R2: Final = 0.001
KB: Final = 10_000.0
MISSING: Final = "drop"
PALINDROMES: Final = "frequency"
BACKGROUND_VARIANTS: Final = 50_000  # drawn from the panel, before pruning
UNPRUNED_VARIANTS: Final = 250_000

FOLLOW_FDR: Final = 0.05
SEED: Final = 0
DEVICE: Final = "auto"
CIS_KB = 500.0  # on each side of a gene
CIS_PROXY_R2 = 0.8
