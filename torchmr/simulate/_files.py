"""GWAS files and a reference panel, for trying `prepare` and `scan` without a download."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from torchmr.data.options import between, seed_number, whole_number
from torchmr.io.export import check_destination, write_table
from torchmr.io.gwas.values import p_of_z

PER_LOCUS, PEOPLE, SAMPLE_SIZE = 5, 500, 100_000
ALLELES = np.array([list(pair) for pair in ("AG", "CT", "AC", "GT", "AG", "CT", "AT")])


class Files(NamedTuple):
    exposures: list[Path]
    outcomes: list[Path]
    panel: Path


def files(
    folder: str | os.PathLike[str],
    exposures: int = 4,
    outcomes: int = 3,
    *,
    effect: float = 0.3,
    loci: int = 1000,
    hits: int = 60,
    suffix: str = ".tsv",
    seed: int = 0,
) -> Files:
    """Write `exposure_1`, ..., `outcome_1`, ... and `panel`. Exposure i acts on outcome i by `effect`, and on no other.

    Each of the `loci` is five variants in LD, and each exposure has effects at `hits` of them. No two exposures
    share a locus while there are enough. Every file has its own choice of effect alleles.
    """
    from bed_reader import to_bed

    size = PER_LOCUS * whole_number("loci", loci, whole_number("hits", hits, 1, 10**6), 10**6)
    folder, generator = Path(folder), np.random.default_rng(seed_number(seed))
    first, second = (
        [
            folder / f"{side}_{i + 1:0{len(str(count))}}{suffix}"
            for i in range(whole_number(f"{side}s", count, 1, 10**5))
        ]
        for side, count in (("exposure", exposures), ("outcome", outcomes))
    )
    between("effect", effect, -np.inf, np.inf)
    folder.mkdir(parents=True, exist_ok=True)
    for path in [*first, *second]:
        check_destination(path, False)
    for part in (".bed", ".bim", ".fam"):
        check_destination(folder / f"panel{part}", False, (part,))

    locus, frequency = np.arange(size) // PER_LOCUS, generator.uniform(0.1, 0.9, loci).repeat(PER_LOCUS)
    alleles, se = (
        ALLELES[generator.integers(len(ALLELES), size=size)],
        (2 * frequency * (1 - frequency) * SAMPLE_SIZE) ** -0.5,
    )
    variants = {
        "snp": np.char.add("rs", (1 + generator.permutation(size)).astype(str)),
        "chrom": (1 + locus % 22).astype(str),
        "pos": locus // 22 * min(11_000_000, 2 * 10**9 // (loci // 22 + 1)) + np.arange(size) % PER_LOCUS * 1000 + 1,
    }
    chance = generator.random((2, PEOPLE, loci), dtype=np.float32).repeat(PER_LOCUS, 2)
    chance = np.where(generator.random(chance.shape) < 0.05, generator.random(chance.shape), chance)
    names = ("sid", "chromosome", "bp_position", "allele_1", "allele_2")
    to_bed(
        folder / "panel.bed",
        (chance < frequency).sum(0).astype("int8"),
        dict(zip(names, (*variants.values(), *alleles.T), strict=True)),
    )

    def write(path: Path, scores: np.ndarray) -> None:
        z = (scores + 0.9 * generator.normal(size=loci))[locus] + 0.19**0.5 * generator.normal(size=size)
        turned = generator.random(size) < 0.5
        columns = {"effect_allele": np.where(turned, *alleles.T[::-1]), "other_allele": np.where(turned, *alleles.T)}
        columns |= {"beta": z * se * (1 - 2 * turned), "se": se, "eaf": np.where(turned, 1 - frequency, frequency)}
        columns |= {"neg_log10_p": p_of_z(z), "n": np.full(size, SAMPLE_SIZE)}
        write_table(pd.DataFrame(variants | columns), path)

    free = np.arange(0)
    for place in range(max(exposures, outcomes)):
        free, scores = generator.permutation(loci) if len(free) < hits else free, np.zeros(loci)
        if place < exposures:
            scores[free[:hits]], free = generator.uniform(8, 20, hits) * generator.choice([-1, 1], hits), free[hits:]
            write(first[place], scores)
        if place < outcomes:
            write(second[place], effect * scores)
    return Files(first, second, folder / "panel")
