"""Sample overlap in the pipeline: LD score regression on a fixed set of variants, read along with the instruments."""

import itertools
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
LEAST_NULL_SHARE = 0.1  # of z-scores under 0.7, which is a half where there is no effect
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
        whole = len(present) >= LEAST_VARIANTS // 2 and np.mean(np.abs(present) * BYTE_STEP < 0.7) > LEAST_NULL_SHARE
        return z if whole else None

    def studies(self, z: Sequence[np.ndarray]) -> Studies:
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

    def with_outcome(self, outcome: Sequence[np.ndarray | None], names: Sequence[str]) -> pd.DataFrame | None:
        """A row for each exposure, in an instrument table's columns. `names` are those of a problem's studies."""
        present = [z for z in outcome if z is not None]
        if not self.usable or len(present) < len(outcome):
            return None
        columns: dict[str, Any] = {}
        if list(names) == ["exposure", "outcome"]:
            found = regress(self._first, second := self.sample.studies(present))
            known = (found.rho.se[:, 0] <= LARGEST_SE) & (found.rho.value[:, 0].abs() < LARGEST_RHO)
            columns = {"rho": found.rho.value[:, 0], "rho_se": found.rho.se[:, 0].clamp(min=1e-4)}
            columns = {name: values.round(decimals=4) for name, values in columns.items()}
            if self.whole:
                parts = itertools.chain(
                    *(
                        (a[0], b[0], c.value[:, 0])
                        for a, b, c in zip(self._first.own, second.own, found[:2], strict=True)
                    )
                )
                columns |= {name: part.round(decimals=6) for name, part in zip(LDSC_COLUMNS, parts, strict=True)}
            columns = {name: torch.where(known, values, torch.nan).numpy() for name, values in columns.items()}
        else:
            rows = [self._among([*self.exposures[place], *present], names) for place in self.usable]
            columns = {name: [row[name] for row in rows] for name in rows[0]}
        return pd.DataFrame(columns, self.usable).reindex(range(len(self.exposures)))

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
