"""LD from two-locus haplotype frequencies, as PLINK 1.9 computes it for clumping."""

import numpy as np


def bit_planes(genotypes: np.ndarray) -> np.ndarray:
    """[variant, person] counts as [variant, genotype, word] bits. A missing call is in no plane."""
    planes = np.packbits(genotypes[:, None] == np.arange(3, dtype=np.int8)[:, None], axis=2)
    return np.pad(planes, ((0, 0), (0, 0), (0, -planes.shape[2] % 8))).view(np.uint64)


@np.errstate(all="ignore")
def allele_frequencies(planes: np.ndarray) -> np.ndarray:
    """Of the counted allele; NaN for a variant without a call."""
    people = np.bitwise_count(planes).sum(2, dtype=np.int64)
    return (people[:, 1] + 2 * people[:, 2]) / (2 * people.sum(1))


def rarer_copies(planes: np.ndarray) -> np.ndarray:
    people = np.bitwise_count(planes).sum(2, dtype=np.int64)
    return people[:, 1] + 2 * np.minimum(people[:, 0], people[:, 2])


@np.errstate(all="ignore")
def haplotype_r(first: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The correlation of the counted alleles of one variant and each other, or row by row, by maximum likelihood.

    Only double heterozygotes have an unknown phase. The share of them in phase solves a cubic, and of its roots
    the likeliest is taken. A variant that does not vary gives NaN.
    """
    planes = first.reshape(-1, *others.shape[1:]).swapaxes(0, 1)
    n = np.bitwise_count(planes[:, None] & others.swapaxes(0, 1)).sum(3, dtype=np.int32).astype(float)
    total = 2 * n.sum((0, 1))
    both, neither, only_first, only_other = (
        (2 * n[a, b] + n[a, 1] + n[1, b]) / total for a, b in ((2, 2), (0, 0), (2, 0), (0, 2))
    )
    half = n[1, 1] / total
    # x·(only_first + half − x)·(only_other + half − x) = (half − x)·(both + x)·(neither + x), as x³ + a·x² + b·x + c.
    a = (both + neither - only_first - only_other - 3 * half) / 2
    b = (both * neither + only_first * only_other + half * (only_first + only_other - both - neither + half)) / 2
    c = -half * both * neither / 2
    q, r = (a * a - 3 * b) / 9, (2 * a**3 - 9 * a * b + 27 * c) / 54
    angles = (np.arccos(np.clip(r / q**1.5, -1, 1)) + 2 * np.pi * np.arange(3)[:, None]) / 3
    cube = -np.copysign(np.cbrt(np.abs(r) + np.sqrt(r * r - q**3)), r)
    single = cube + np.where(cube == 0, 0, q / cube)
    x = np.clip(
        np.nan_to_num(np.where(r * r < q**3 * (1 + 1e-9), -2 * np.sqrt(q) * np.cos(angles), single) - a / 3), 0, half
    )
    shares = both + x, neither + x, only_first + half - x, only_other + half - x
    known = (both, neither, only_first, only_other, half)
    chances = (*shares, shares[0] * shares[1] + shares[2] * shares[3])
    likelihood = sum(weight * np.log(np.maximum(chance, 1e-300)) for weight, chance in zip(known, chances, strict=True))
    together = both + np.take_along_axis(x, np.argmax(likelihood, 0)[None], 0)[0]
    ours, theirs = both + only_first + half, both + only_other + half
    spread = ours * (1 - ours) * theirs * (1 - theirs)
    return np.where(spread > 1e-15, (together - ours * theirs) / np.sqrt(spread), np.nan)
