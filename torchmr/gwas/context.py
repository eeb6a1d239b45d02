"""What both stages of the pipeline work with: the settings, the panel, and the background's variants."""

from collections.abc import Callable, Container, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from torchmr.gwas.cis import Genes
from torchmr.gwas.excluding import Excluded
from torchmr.gwas.harmonise import Harmoniser
from torchmr.gwas.overlap import LEAST_VARIANTS, OverlapSample, overlap_variants
from torchmr.gwas.panel import Panel
from torchmr.gwas.reading import Member, Record, recording
from torchmr.gwas.reference import PanelSource, random_variants
from torchmr.gwas.settings import Settings
from torchmr.gwas.variants import completed
from torchmr.io.grid import Entry
from torchmr.io.notes import collecting


class Samples(NamedTuple):
    """What a study has of the variants that are read from all."""

    background: pd.DataFrame | None
    z: np.ndarray | None


@dataclass
class Context:
    settings: Settings
    panel_source: PanelSource | None
    cache: bool = False
    # With the files that were there when the work was planned, a failure is recorded with its study, and not raised.
    present: Container[str] | None = None
    keep: Callable[[str, Callable[[], pd.DataFrame]], pd.DataFrame] = lambda kind, make: make()

    @cached_property
    def panel(self) -> Panel | None:
        return None if self.panel_source is None else Panel.open(self.panel_source)

    @cached_property
    def genes(self) -> Genes | None:
        return None if self.settings.genes is None else Genes(self.settings.genes, self.settings.window)

    @cached_property
    def excluded(self) -> Excluded:
        return Excluded(self.settings.exclude, self.panel)

    def guard(self, records: list[Record]) -> AbstractContextManager[None]:
        return nullcontext() if self.present is None else recording(records, self.present)

    @cached_property
    def random(self) -> pd.DataFrame | None:
        """The background's variants, of which those that are `pruned` are not in LD."""
        settings = self.settings
        if not settings.background:
            return None

        def draw() -> pd.DataFrame:
            assert self.panel is not None
            drawn = random_variants(self.panel, settings.background, settings.seed, settings.unpruned)
            return drawn if "unpruned" in settings.backgrounds else drawn[drawn["pruned"]].reset_index(drop=True)

        return completed(self.keep("random", draw), "", ())

    @cached_property
    def overlap(self) -> OverlapSample | None:
        panel = self.panel
        if not self.settings.overlap or panel is None or len(panel) < LEAST_VARIANTS:
            return None
        variants = self.keep("ld_scores", lambda: overlap_variants(panel))
        return OverlapSample(completed(variants, "", ())) if len(variants) >= LEAST_VARIANTS // 2 else None

    @property
    def sampled(self) -> list[pd.DataFrame | None]:
        """The variants that are read from every study."""
        return [self.random, None if self.overlap is None else self.overlap.variants.table]

    @cached_property
    def _to_panel(self) -> Harmoniser:
        assert self.random is not None
        return Harmoniser(self.random.assign(beta=0.0, se=1.0), "the panel", "drop")

    def samples(self, member: Member) -> Samples:
        if member.samples is not None:
            return member.samples
        return Samples(self._background(member.gwas), None if self.overlap is None else self.overlap.z_of(member.gwas))

    def _background(self, gwas: pd.DataFrame) -> pd.DataFrame | None:
        """A study's effects on the background's variants, for the panel's alleles, so that any two studies agree."""
        if self.random is None:
            return None
        with collecting([]):
            aligned = self._to_panel.align({"study": gwas})
        places = np.flatnonzero(aligned.dropped.codes < 0)
        rows = gwas.take(aligned.rows["study"][places])
        beta = rows["beta"].to_numpy() * aligned.signs["study"][places]
        return pd.DataFrame({"place": places.astype(np.int32), "beta": beta, "se": rows["se"].to_numpy()})


class Stack:
    """Tables that will be stored as one. Adding one gives its place."""

    def __init__(self) -> None:
        self.tables: list[pd.DataFrame] = []
        self.length = 0

    def add(self, table: pd.DataFrame) -> list[int]:
        self.tables.append(table)
        self.length += len(table)
        return [self.length - len(table), self.length]

    def joined(self) -> pd.DataFrame:
        return self.tables[0] if len(self.tables) == 1 else pd.concat(self.tables, ignore_index=True)


def stacked(stacks: dict[str, Stack]) -> dict[str, pd.DataFrame]:
    return {name: stack.joined() for name, stack in stacks.items() if stack.tables}


def describe(unit: int, members: Sequence[Member], studies: list[str]) -> Entry:
    """An exposure or outcome that is made of some traits, whose columns are called `studies`."""
    return {
        "unit": unit,
        "name": " + ".join(member.name for member in members),
        "studies": studies,
        "scales": [member.scale for member in members],
        "identities": [member.identity for member in members],
        "error": None,
    }


def describe_failure(unit: int, names: list[str], studies: list[str], records: list[Record]) -> Entry:
    error = next(record["error"] for record in records if record["error"])
    known: dict[str, Any] = {"unit": unit, "name": " + ".join(names), "studies": studies}
    return known | {"scales": [None] * len(studies), "identities": [], "error": error}
