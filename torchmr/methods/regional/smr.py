"""Summary-data-based MR at the top variant, with the HEIDI test."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from torchmr import defaults
from torchmr.data.declarations import Shows
from torchmr.data.options import between
from torchmr.data.status import Status, flag
from torchmr.data.summary import Row, probability
from torchmr.engine.fitter import Job
from torchmr.engine.regions import Checked, Region, checked, distinct_rows
from torchmr.engine.selection import z_of
from torchmr.engine.terms import Columns, blank, normal_term, p_columns
from torchmr.inference.tails import weighted_chi2_log_p
from torchmr.methods.regional.base import PICTURES, STANDARD, Regional, describe_check

LEAST_Z2, MOST_CANDIDATES, MOST_VARIANTS, LEAST_VARIANTS = 10.0, 500, 20, 3
R2_RANGE, TIE = (0.05, 0.9), 1e-6


class SMR(Regional):
    """Estimate the effect from the exposure's top variant, and test whether its neighbours give the same ratio.

    A small `heidi_pvalue` suggests two causal variants in LD. A large one does not show that there is only one, so
    read it beside `Coloc`. It needs the region's LD. See docs/regions.md.

    Parameters
    ----------
    p_exposure : float
        The top variant must reach this.
    """

    name = "smr"
    assumes = "the top variant acts on the outcome only through the exposure"
    paper = (
        "Zhu, Zhang, Hu and others (2016). Integration of summary data from GWAS and eQTL studies predicts complex "
        "trait gene targets. Nature Genetics."
    )
    shows = Shows(pictures=PICTURES, variants=("top_snp", "reversed_snp"))
    numbers, places = (*STANDARD, "heidi_pvalue", "heidi_neg_log10_p", "n_heidi"), ("top_snp",)

    def __init__(self, p_exposure: float = defaults.P) -> None:
        super().__init__()
        self.p_exposure = between("p_exposure", p_exposure, 1e-300, 1, ends=True)

    def checked_regions(self, region: Region) -> Iterator[Checked]:
        """The choice of variants is the exposure's own, and only the LD of its candidates is used."""
        first, sets = distinct_rows(region.column("beta_exposure") / region.column("se_exposure"))
        for number in range(len(first)):
            yield from checked(region.with_pairs(sets == number), lambda own: _candidates(_strength(own)))

    def fit_region(self, region: Region, job: Job) -> Columns:
        size = _strength(region)
        top = (size >= size.max() - TIE).nonzero()[-1]
        chosen = region.with_variants(torch.cat([top, _neighbours(region, size, top)]))
        (x, sx, y, sy), ld = chosen.pair(), chosen.ld.detach()
        ratio = y / x.masked_fill(x == 0, 1.0)
        columns = normal_term(ratio[:, 0], torch.hypot(sy[:, 0], ratio[:, 0] * sx[:, 0]) / x[:, 0].abs())
        log_p = torch.full_like(ratio[:, 0], math.nan)
        if len(ld) >= LEAST_VARIANTS:
            with torch.no_grad():
                log_p = _heidi(ratio, sy / x, ratio * sx / x, ratio * (sx / x) ** 2, ld)
        columns |= p_columns(log_p, "heidi_") | {"n_heidi": torch.full_like(log_p, len(ld))}
        columns["top_snp"] = chosen.column("slot")[:, 0]
        weak = (size[top] < z_of(self.p_exposure)).expand(len(x))
        return blank(columns, weak) | {
            "status": flag(Status.WEAK_INSTRUMENTS, weak, torch.zeros_like(weak, dtype=torch.int8))
        }

    @staticmethod
    def describe(rows: Mapping[Any, Row]) -> list[str]:
        row = rows["causal"]
        heidi = f"HEIDI p = {probability(row, 'heidi_')} from {row['n_heidi']:.0f} variants"
        heidi = "too few variants in LD with it for HEIDI" if math.isnan(row["heidi_pvalue"]) else heidi
        linkage = ", which suggests two linked causal variants" * (row["heidi_pvalue"] < 0.05)
        return [f"the top variant is {row['top_snp']}; {heidi}{linkage}.", *describe_check(row)]


def _strength(region: Region) -> Tensor:
    block, row = region.block, region.rows[0]
    return (block["beta_exposure"][row] / block["se_exposure"][row]).detach().abs()[region.columns]


def _candidates(size: Tensor) -> Tensor:
    """In the data's order, or strongest first if there are too many."""
    strong = (size.square() > LEAST_Z2).nonzero()[:, 0]
    return strong if len(strong) <= MOST_CANDIDATES else size.argsort(descending=True, stable=True)[:MOST_CANDIDATES]


def _neighbours(region: Region, size: Tensor, top: Tensor) -> Tensor:
    candidates = _candidates(size)
    if "pos" in region.block and len(candidates) < MOST_CANDIDATES:
        candidates = candidates[region.block["pos"][region.rows[0], region.columns[candidates]].argsort(stable=True)]
    r2 = region.with_variants(torch.cat([top, candidates])).ld.detach().square()
    near = ((r2[0, 1:] > R2_RANGE[0]) & (r2[0, 1:] < R2_RANGE[1]) & (candidates != top)).nonzero()[:, 0]
    # Of every two that are nearly copies, the one with more such copies goes, or else the earlier.
    copies = (r2[near + 1][:, near + 1] > R2_RANGE[1]).triu(1)
    counts = copies.sum(0) + copies.sum(1)
    earlier = counts[:, None] >= counts
    kept = candidates[near[~((copies & earlier).any(1) | (copies & ~earlier).any(0))]]
    return kept[size[kept].argsort(descending=True, stable=True)[: MOST_VARIANTS - 1]]


def _heidi(ratio: Tensor, by_y: Tensor, by_x: Tensor, second_order: Tensor, ld: Tensor) -> Tensor:
    """The other arguments are each ratio's error from y, from x, and the next term of that."""

    def outer(values: Tensor) -> Tensor:
        return values[..., None] * values[:, None]

    c = ld * (outer(by_y) + outer(by_x)) - outer(second_order)
    v = c[:, 1:, 1:] - c[:, :1, 1:] - c[:, 1:, :1] + c[:, :1, :1]
    variances = v.diagonal(dim1=1, dim2=2)
    q = ((ratio[:, 1:] - ratio[:, :1]).square() / variances).sum(1)
    weights = torch.linalg.eigvalsh((v * outer(variances.rsqrt())).nan_to_num(0, 0, 0))
    return weighted_chi2_log_p(q, weights.clamp(min=0)).masked_fill(~(variances > 0).all(1), math.nan)
