"""Sample overlap in the pipeline: LD score regression on a fixed set of variants, read along with the instruments."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch

from torchmr.analysis.ld_regression import BLOCKS, BYTE_MISSING, BYTE_STEP, Scores, Studies, as_bytes, regress
from torchmr.data.columns import LDSC_COLUMNS, overlap_names
from torchmr.gwas.alleles import Records, match
from torchmr.gwas.harmonise import Partners
from torchmr.gwas.ld_scores import regressed, scores_of, spread_variants
from torchmr.gwas.lookup import IndexedGwas
from torchmr.gwas.panel import Panel
from torchmr.io.cache_folder import cache_entry, make_room, outdated
from torchmr.io.export import replacing

VARIANTS, LEAST_VARIANTS = 200_000, 25_000  # with fewer, the standard error is beyond use
LARGEST_SE, LARGEST_RHO = 0.02, 0.99
LAYOUT = 1
TOGETHER = 16  # outcomes, which share one pass over the exposures
LEAST_NULL_SHARE = 0.03  # of z-scores under 0.25, which is a fifth where there is no effect
MOST_TURNED = 0.001  # of a study's variants on the other strand, for its palindromes to be trusted


def overlap_variants(panel: Panel) -> pd.DataFrame:
    """Common variants with their LD scores. They take a pass over the whole panel, so the cache folder keeps them."""
    entry = cache_entry(panel.paths, VARIANTS, LAYOUT, ".ldscores")
    with suppress(OSError):
        return pd.read_parquet(entry)
    rows = spread_variants(panel, VARIANTS)[0]
    rows = rows[regressed(panel.variants(rows))]
    rows = rows[: len(rows) - len(rows) % BLOCKS]
    table = panel.variants(rows).assign(ld_score=scores_of(panel, rows))
    with suppress(OSError):
        make_room(entry)
        with replacing(entry) as draft:
            table.to_parquet(draft)
        for stale in outdated(entry):
            stale.unlink(missing_ok=True)
    return table


def aligned_z(variants: IndexedGwas, gwas: pd.DataFrame, name: str) -> tuple[np.ndarray, np.ndarray]:
    """A study's z-scores for the variants' effect alleles, with NaN where it has none; and its rows, or -1."""
    study = IndexedGwas(gwas)
    partners = Partners.find(variants, study, ("The LD scores", name))
    rows = np.where(partners.disputed, -1, partners.rows)
    ours = variants.records.without_frequency()
    found = match(ours, study.records.take(rows), "forward")
    sign = found.sign
    if np.count_nonzero((sign != 0) & ~found.exact) > MOST_TURNED * np.count_nonzero(sign):
        sign = np.where(_palindromic(ours), 0, sign)
    with np.errstate(all="ignore"):
        z = np.append(gwas["beta"].to_numpy() / np.where(gwas["se"] > 0, gwas["se"], np.nan), np.nan)
    return np.where(sign == 0, np.nan, z[rows] * sign), rows


def is_unfiltered(z: np.ndarray) -> bool:
    """Whether a study still has its variants that show nothing."""
    return bool(np.mean(np.abs(z) < 0.25) > LEAST_NULL_SHARE)


def _palindromic(records: Records) -> np.ndarray:
    return np.array([letters.palindromic for letters in records.letters], dtype=bool)[records.codes]


class OverlapSample:
    """It takes a `completed` table of `overlap_variants`."""

    def __init__(self, variants: pd.DataFrame) -> None:
        self.variants = IndexedGwas(variants)
        self.scores = Scores.of(torch.tensor(variants["ld_score"].to_numpy(), device="cpu"), 1.0)

    def z_of(self, gwas: pd.DataFrame) -> np.ndarray | None:
        """As bytes. A study that has too few of the variants, or only its significant ones, cannot show overlap."""
        if len(gwas) < LEAST_VARIANTS // 2:
            return None
        z = as_bytes(torch.from_numpy(aligned_z(self.variants, gwas, "the study")[0])).numpy()
        present = z[z != BYTE_MISSING]
        return z if len(present) >= LEAST_VARIANTS // 2 and is_unfiltered(present * BYTE_STEP) else None

    def studies(self, z: Sequence[Any]) -> Studies:
        return Studies(torch.from_numpy(np.stack(z)), None, self.scores)


class Overlaps:
    """Some exposures' z-scores, made ready once for any number of outcomes. Each exposure is a list of studies."""

    def __init__(self, sample: OverlapSample, exposures: Sequence[Sequence[np.ndarray | None]], whole: bool) -> None:
        """With `whole`, a pair gets all of its regression, and not only ρ."""
        self.sample, self.exposures, self.whole = sample, exposures, whole
        self.usable = [place for place, own in enumerate(exposures) if all(z is not None for z in own)]

    @cached_property
    def _first(self) -> Studies:
        return self.sample.studies([z for place in self.usable for z in self.exposures[place] if z is not None])

    def with_outcomes(
        self, outcomes: Sequence[Sequence[np.ndarray | None]], names: Sequence[str]
    ) -> list[pd.DataFrame | None]:
        """For each outcome, a row for each exposure in a table's columns. `names` are a problem's studies."""
        whole = [place for place, own in enumerate(outcomes) if self.usable and all(z is not None for z in own)]
        found: dict[int, Any] = {}
        if list(names) != ["exposure", "outcome"]:
            for place in whole:
                found[place] = [self._among([*self.exposures[each], *outcomes[place]], names) for each in self.usable]
        else:
            for run in (whole[start : start + TOGETHER] for start in range(0, len(whole), TOGETHER)):
                columns = self._of_pairs(self.sample.studies([outcomes[place][0] for place in run]))
                found |= {place: {name: own[:, at] for name, own in columns.items()} for at, place in enumerate(run)}
        tables = {
            place: pd.DataFrame(own, self.usable).reindex(range(len(self.exposures))) for place, own in found.items()
        }
        return [tables.get(place) for place in range(len(outcomes))]

    def _of_pairs(self, outcomes: Studies) -> dict[str, np.ndarray]:
        """[exposure, outcome]. They are rounded, so that a pair has the same numbers whichever others it is with."""
        found = regress(self._first, outcomes)
        known = (found.rho.se <= LARGEST_SE) & (found.rho.value.abs() < LARGEST_RHO)
        columns = {"rho": found.rho.value.round(decimals=4), "rho_se": found.rho.se.clamp(min=1e-4).round(decimals=4)}
        if self.whole:
            sides = zip(self._first.own, outcomes.own, (found.intercept, found.slope), strict=True)
            parts = [part for ours, theirs, cross in sides for part in (ours[0, :, None], theirs[0], cross.value)]
            columns |= {name: part.round(decimals=5) for name, part in zip(LDSC_COLUMNS, parts, strict=True)}
        return {name: torch.where(known, values, torch.nan).numpy() for name, values in columns.items()}

    def _among(self, z: Sequence[Any], names: Sequence[str]) -> dict[str, float]:
        rho = regress(studies := self.sample.studies(z), studies).rho
        values = rho.value.clamp(-LARGEST_RHO, LARGEST_RHO).round(decimals=4)
        values, errors = (
            values.masked_fill(~(rho.se <= LARGEST_SE), torch.nan),
            rho.se.clamp(min=1e-4).round(decimals=4),
        )
        return {
            name.replace("rho", kind, 1): float(own[place])
            for place, name in overlap_names(names).items()
            for kind, own in (("rho", values), ("rho_se", errors))
        }
