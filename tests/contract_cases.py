"""How the contract suite drives each registry entry: quick options, and data of the kind it takes."""

from dataclasses import dataclass, field

import torch
from helpers import EFFECTS, random_effects

import torchmr as mr


class PairsKind:
    """Makes and alters one kind of data. Columns are dicts of [pair, snp, ...] tensors."""

    def columns(self, pairs, snps, seed=0, slope=0.3):
        return dict(zip(EFFECTS, random_effects(pairs, snps, seed=seed, slope=slope), strict=True))

    def build(self, columns, mask=None):
        return mr.Pairs(**columns, mask=mask)

    def rescaled(self, columns, exposure, outcome):
        return {name: value * (exposure if "exposure" in name else outcome) for name, value in columns.items()}

    def overwhelming(self, snps):
        """Data whose p-value is far below the smallest float."""
        generator = torch.Generator().manual_seed(0)
        x, noise = torch.randn(2, 1, snps, generator=generator, dtype=torch.float64)
        x = x + 2 * x.sign()
        return dict(zip(EFFECTS, (x, 1e-3 + 0 * x, x + 1e-3 * noise, 1e-3 + 0 * x), strict=True))


@dataclass
class Case:
    options: dict = field(default_factory=dict)  # few replicates
    point: dict = field(default_factory=dict)  # further options that leave only the point estimate
    kind: PairsKind = field(default_factory=PairsKind)
    tail_term: str | None = None  # the term whose p-value can underflow, if not the main one


CASES = {"ivw": Case(), "pcmr": Case({"n_boot": 40, "n_null": 6, "n_null_boot": 5}, {"n_boot": 0}, tail_term="single")}
