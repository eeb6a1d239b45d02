"""The correlation of two studies' errors, from samples that they share."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchmr.data.block import Block
from torchmr.data.summary import Row, number
from torchmr.engine.terms import Columns

SOURCES = ("unknown", "stated", "estimated")


class Overlap(NamedTuple):
    """For each pair of a clean block. Where it is not `known`, both numbers are 0."""

    rho: Tensor
    se: Tensor
    known: Tensor

    @classmethod
    def of(cls, block: Block, stated: float | None = None) -> "Overlap":
        if stated is not None or "rho" not in block:
            zero = torch.zeros_like(block["n_snps"], dtype=torch.float64)
            return cls(zero + (stated or 0), zero, torch.full_like(zero, stated is not None, dtype=torch.bool))
        rho, se = block.mean(block["rho"]), block.mean(block["rho_se"])
        return cls(rho, se.nan_to_num(0.0), se.isfinite() & (block["n_snps"] > 0))

    @property
    def columns(self) -> Columns:
        """For a method's row. `SOURCES` has the words for `overlap`."""
        numbers = {
            "rho": self.rho.masked_fill(~self.known, math.nan),
            "rho_se": self.se.masked_fill(~self.known, math.nan),
        }
        return {"overlap": self.known.to(torch.int8) + (self.se > 0), **numbers}


def error_covariance(block: Block) -> Tensor | None:
    """ρ·sx·sy for each used variant, if the data have a ρ."""
    if "rho" not in block:
        return None
    return torch.where(block.used(), block["rho"] * block["se_exposure"] * block["se_outcome"], 0.0)


def describe_overlap(row: Row) -> str:
    if row["overlap"] == "unknown":
        return "sample overlap is not known, and this row holds only if the two studies share no people"
    error = f" (se {number(row['rho_se'], 2)})" if row["overlap"] == "estimated" else ""
    return f"the errors' correlation from sample overlap is {row['overlap']} as {number(row['rho'], 3)}{error}"
