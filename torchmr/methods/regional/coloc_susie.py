"""Colocalisation signal by signal."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from torchmr.data.batch import Batch
from torchmr.data.block import Block
from torchmr.data.declarations import Shows
from torchmr.data.options import whole_number
from torchmr.data.status import Status, flag
from torchmr.data.summary import Row
from torchmr.engine.fitter import Fit, Job
from torchmr.engine.regions import Region
from torchmr.engine.terms import Columns
from torchmr.methods.regional.base import PICTURES, Regional, describe_check
from torchmr.methods.regional.coloc import (
    ANSWERS,
    HYPOTHESES,
    VERDICTS,
    checked_priors,
    lead_missing,
    posterior,
    verdict,
)
from torchmr.methods.regional.susie import Mapped

LEADS = ("lead_exposure", "lead_outcome")
PLACE = ("size_exposure", "size_outcome")


class ColocSuSiE(Regional):
    """Fine-map both traits, and ask for each two of their signals whether they come from one variant.

    It allows several causal variants, and needs the region's LD. The rows are in order of `pp_h4`, and those with a
    signal that the panel cannot support come last. See docs/regions.md.

    Parameters
    ----------
    p1, p2, p12 : float
        As for `Coloc`.
    signals : int
        The most causal variants that a trait may have.
    """

    name = "coloc_susie"
    assumes = "the panel's LD is that of both studies"
    paper = (
        "Wallace (2021). A more accurate method for colocalisation analysis allowing for multiple causal variants. "
        "PLoS Genetics. Wang, Sarkar, Carbonetto and Stephens (2020). A simple new approach to variable selection in "
        "regression, with application to genetic fine mapping. Journal of the Royal Statistical Society B."
    )
    shows = Shows(
        ANSWERS, {"verdict": VERDICTS}, pictures=PICTURES, variants=(*LEADS, "reversed_snp"), verdict="verdict"
    )
    numbers, places = (*HYPOTHESES, "pp_h4_strict", *PLACE), LEADS

    def __init__(self, p1: float = 1e-4, p2: float = 1e-4, p12: float = 5e-6, *, signals: int = 10) -> None:
        super().__init__()
        self.p1, self.p2, self.p12 = checked_priors(p1, p2, p12)
        self.signals = whole_number("signals", signals, 1, 20)
        self._terms = tuple(f"signals_{number + 1}" for number in range(self.signals**2))
        self.shows = replace(self.shows, optional_terms=self._terms[1:])

    def min_snps(self, data: Batch) -> int:
        return 2

    @property
    def footprint(self) -> int:
        return 4 * len(self._terms)

    def breadth(self, data: Batch) -> int:
        return 2 * self.signals

    def fit_region(self, region: Region, job: Job) -> Columns:
        assert job.data.shared_ld is not None
        mapped = Mapped.of(region, self.signals, job.data.shared_ld.people)
        listed = [
            (
                pair,
                ours,
                theirs,
                a.effect,
                b.effect,
                a.lead,
                b.lead,
                len(a.members),
                len(b.members),
                a.supported and b.supported,
            )
            for pair, (ours, theirs) in enumerate(mapped.trait.T.tolist())
            for a, b in itertools.product(mapped.signals[ours], mapped.signals[theirs])
        ]
        pair, ours, theirs, a, b, *leads, first, second, supported = region.rows.new_tensor(listed).view(-1, 10).T
        factors, count = mapped.effects.log_factors, torch.full_like(pair, len(region.columns))
        found = posterior(factors[ours, a], factors[theirs, b], count, (self.p1, self.p2, self.p12))
        found |= dict(zip(PLACE, (first.double(), second.double()), strict=True))
        found |= {
            name: region.block["slot"][region.rows[pair], region.columns[lead]]
            for name, lead in zip(LEADS, leads, strict=True)
        }
        found["status"] = flag(Status.UNSUPPORTED_SIGNAL, supported == 0, torch.zeros_like(pair, dtype=torch.int8))

        order = (4 * pair - 2 * supported - found["pp_h4"].detach()).argsort(stable=True)
        place = torch.arange(len(pair), device=pair.device) - torch.searchsorted(pair.contiguous(), pair.contiguous())
        shape, fills = (
            (len(region.rows), len(self._terms)),
            dict.fromkeys(LEADS, -1) | {"status": Status.NOT_APPLICABLE.value},
        )
        columns = {
            name: own.new_full(shape, fills.get(name, math.nan)).index_put((pair, place), own[order])
            for name, own in found.items()
        }
        status = columns["status"]
        status[:, 0].masked_fill_(status[:, 0] == Status.NOT_APPLICABLE, Status.NO_CREDIBLE_SET)
        failed = ~mapped.effects.converged[mapped.trait].all(0)[:, None]
        numbers = {name: own.masked_fill(failed, fills.get(name, math.nan)) for name, own in columns.items()}
        return numbers | {"status": status.masked_fill(failed, Status.NOT_CONVERGED)}

    def fit_block(self, block: Block, job: Job) -> Fit:
        columns, check = self.rows(block, job, (len(self._terms),))
        lost = lead_missing(block)[:, None]
        columns |= {"verdict": verdict(columns, lost), "status": flag(Status.LEAD_MISSING, lost, columns["status"])}
        apart = {name: values.unbind(1) for name, values in columns.items()}
        terms = {term: {name: own[place] for name, own in apart.items()} for place, term in enumerate(self._terms)}
        terms[self._terms[0]] |= check
        return Fit(terms, left_out=check["n_reversed"])

    @staticmethod
    def describe(rows: Mapping[Any, Row]) -> list[str]:
        leads = [
            f"{term} are {row['lead_exposure']} and {row['lead_outcome']}: {row['verdict']}."
            for term, row in rows.items()
        ]
        return [*leads, *describe_check(next(iter(rows.values())))]
