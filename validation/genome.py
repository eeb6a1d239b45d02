"""Genome-wide files with LD and overlapping samples, made apart from `mr.simulate` and from the methods' models.

A block's haplotypes are thresholded Gaussian chains. The studies' LD is that of 20,000 people, and the panel has 400
others. Effects lie on single variants, and reach their neighbours through the LD.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from bed_reader import to_bed
from scipy.special import log_ndtr, ndtri

WIDTH, KINDS, PEOPLE, PANEL, SAMPLE = 20, 50, 20_000, 400, 100_000


class Traits(NamedTuple):
    """Sizes are in z. Exposure i acts on outcome i by `effect`, and every two studies' errors correlate by `rho`."""

    count: int = 12
    effect: float = 0.2
    rho: float = 0.3
    causal: int = 1500
    size: float = 3.0
    heavy: bool = False
    polygenic: float = 0.1  # the sd of every variant's own small effect on each trait
    shared: float = 0.0  # the correlation of those between all traits


class Genome:
    def __init__(self, folder: Path, blocks: int = 4000, seed: int = 0) -> None:
        self.folder, self.blocks, self.random = folder, blocks, np.random.default_rng(seed)
        frequency = self.random.uniform(0.1, 0.9, (KINDS, 1)) + self.random.normal(0, 0.02, (KINDS, WIDTH))
        memory, self.kind = 1 - self.random.uniform(0.03, 1, KINDS) ** 3, self.random.integers(KINDS, size=blocks)
        self.ld = np.stack([np.corrcoef(own) for own in self._genotypes(frequency, memory, PEOPLE)])
        self.frequency, place = frequency[self.kind].ravel(), np.arange(blocks * WIDTH)
        per_chromosome = -(-blocks // 22)
        self.variants = pd.DataFrame({"snp": np.char.add("rs", (place + 1).astype(str))})
        self.variants["chrom"] = (1 + place // WIDTH // per_chromosome).astype(str)
        self.variants["pos"] = (
            40_000_000
            + place // WIDTH % per_chromosome * min(2_500_000, 2 * 10**9 // per_chromosome)
            + place % WIDTH * 500
        )
        genotypes = self._genotypes(frequency[self.kind], memory[self.kind], PANEL).reshape(-1, PANEL)
        fields = dict(zip(("sid", "chromosome", "bp_position"), self.variants.to_numpy().T, strict=True))
        to_bed(
            folder / "panel.bed", genotypes.T, fields | {"allele_1": ["A"] * len(place), "allele_2": ["G"] * len(place)}
        )
        self.panel = folder / "panel"

    def _genotypes(self, frequency: np.ndarray, memory: np.ndarray, people: int) -> np.ndarray:
        counts, chain = np.empty((len(memory), WIDTH, people), dtype=np.int8), 0.0
        for place in range(WIDTH):
            kept = memory[:, None].astype(np.float32) * (place > 0)
            chain = kept * chain + np.sqrt(1 - kept**2) * self.random.standard_normal((2, len(memory), people), "f")
            counts[:, place] = (chain < ndtri(frequency[:, place, None])).sum(0)
        return counts

    def _normal(self) -> np.ndarray:
        return self.random.normal(size=(self.blocks, WIDTH, 1))

    def write(self, traits: Traits, name: str = "") -> tuple[list[Path], list[Path]]:
        """The exposures' files and the outcomes'."""
        ld, root = self.ld[self.kind], np.linalg.cholesky(self.ld)[self.kind]
        noise, background, files = self._normal(), self._normal(), ([], [])
        for number in range(traits.count):
            effects = np.zeros((self.blocks, WIDTH, 1))
            sizes = (
                self.random.standard_t(3, traits.causal) / 3**0.5
                if traits.heavy
                else self.random.normal(size=traits.causal)
            )
            effects.flat[self.random.choice(effects.size, traits.causal, replace=False)] = traits.size * sizes
            for side, own in zip(("exposure", "outcome"), files, strict=True):
                effects += traits.polygenic * (
                    traits.shared**0.5 * background + (1 - traits.shared) ** 0.5 * self._normal()
                )
                errors = traits.rho**0.5 * noise + (1 - traits.rho) ** 0.5 * self._normal()
                own.append(self._file(f"{name}{side}_{number}", (ld @ effects + root @ errors).ravel()))
                effects = traits.effect * effects
        return files

    def _file(self, name: str, z: np.ndarray) -> Path:
        turned, se = self.random.random(len(z)) < 0.5, (2 * self.frequency * (1 - self.frequency) * SAMPLE) ** -0.5
        columns = {"effect_allele": np.where(turned, "G", "A"), "other_allele": np.where(turned, "A", "G"), "se": se}
        columns |= {"beta": np.where(turned, -z, z) * se, "neg_log10_p": -(log_ndtr(-abs(z)) + np.log(2)) / np.log(10)}
        self.variants.assign(**columns, n=SAMPLE).to_parquet(path := self.folder / f"{name}.parquet")
        return path


def truths(table: pd.DataFrame, traits: Traits) -> pd.Series:
    exposure, outcome = (table[side].str.rpartition("_")[2] for side in ("exposure", "outcome"))
    return (exposure == outcome) * traits.effect
