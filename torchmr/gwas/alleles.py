"""The one rule for whether two records describe the same variant, and with which sign."""

import functools
import re
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

Policy = Literal["frequency", "forward", "drop"]

COMPLEMENT = str.maketrans("ACGT", "TGCA")
CLEAR = 0.08 - 1e-9  # a frequency at least this far from one half tells the alleles apart
CLOSE = 0.2  # the most by which two studies' frequencies of one allele may differ
LEAST_OPPOSITE, MOST_OPPOSITE = 3, 0.25  # variants whose frequencies contradict their letters: a count and a share
MISMATCH = "alleles do not match"


class Letters(NamedTuple):
    effect: str  # "" is missing
    other: str

    @property
    def palindromic(self) -> bool:
        return len(self.effect) == 1 and self.effect in "ACGT" and self.other == self.effect.translate(COMPLEMENT)

    @property
    def single_base(self) -> bool:
        return all(allele in ("A", "C", "G", "T") for allele in self)

    @property
    def coded(self) -> bool:
        return any(re.fullmatch(r"[IDR]\d*", allele) for allele in self)

    @property
    def valid(self) -> bool:
        sequences = all(re.fullmatch(r"[ACGT]*|-|[ID]\d*|R", allele) for allele in self)
        return bool(self.effect) and self.effect != self.other and sequences


class Records(NamedTuple):
    """Many variants' alleles, as codes into the few distinct `letters`, and their frequencies."""

    codes: np.ndarray
    letters: list[Letters]
    frequency: np.ndarray

    @classmethod
    def of(cls, gwas: pd.DataFrame, frequency: np.ndarray | None = None) -> "Records":
        (effect, effects), (other, others) = (pd.factorize(gwas[name]) for name in ("effect_allele", "other_allele"))
        firsts, seconds = ["", *effects.tolist()], ["", *others.tolist()]
        codes, keys = pd.factorize((effect + 1) * len(seconds) + other + 1)
        letters = [Letters(firsts[key // len(seconds)], seconds[key % len(seconds)]) for key in keys.tolist()]
        return cls(codes, letters, gwas["eaf"].to_numpy(float) if frequency is None else frequency)

    def take(self, rows: np.ndarray) -> "Records":
        """Row -1 is a record with nothing in it."""
        codes, frequency = np.append(self.codes, len(self.letters)), np.append(self.frequency, np.nan)
        return Records(codes[rows], [*self.letters, Letters("", "")], frequency[rows])

    def without_frequency(self, where: np.ndarray | bool = True) -> "Records":
        return self._replace(frequency=np.where(where, np.nan, self.frequency))


class Evidence(NamedTuple):
    """All that the rule takes from two frequencies."""

    sign: int  # that they alone give, or 0
    missing: bool
    apart: bool
    apart_if_swapped: bool


class Match(NamedTuple):
    sign: int  # what the second record's effect is multiplied by; 0 if there is no safe answer
    reason: str = ""
    exact: bool = True  # False if it took the other strand


class Matches(NamedTuple):
    codes: np.ndarray
    kinds: list[Match]

    @property
    def sign(self) -> np.ndarray:
        return np.array([kind.sign for kind in self.kinds], dtype=np.int8)[self.codes]

    @property
    def exact(self) -> np.ndarray:
        return np.array([kind.exact for kind in self.kinds], dtype=bool)[self.codes]


def match(first: Records, second: Records, policy: Policy = "frequency") -> Matches:
    """Row by row, whichever comes first. The rule runs once for each distinct case."""
    a, b = first.frequency - 0.5, second.frequency - 0.5
    clear = (np.minimum(abs(a), abs(b)) >= CLEAR) & (abs(abs(a) - abs(b)) <= CLOSE)
    flags = np.zeros(len(a), dtype=np.uint8)
    for bit, flag in enumerate((clear, a * b > 0, np.isnan(a + b), abs(a - b) > CLOSE, abs(a + b) > CLOSE)):
        flags |= flag.view(np.uint8) << bit
    codes, cases = pd.factorize((first.codes * len(second.letters) + second.codes) << 5 | flags)
    kinds = []
    for case in cases.tolist():
        ours, theirs = divmod(case >> 5, len(second.letters))
        kinds.append(_case(first.letters[ours], second.letters[theirs], case & 31, policy))
    return Matches(codes, kinds)


def frequencies_inverted(first: Records, second: Records, group: np.ndarray | None = None) -> np.ndarray:
    """For each group, whether frequencies contradict the letters too often.

    They do when one study's is of the other allele, or of the minor one.
    """
    codes, cases = pd.factorize(first.codes * len(second.letters) + second.codes)
    places = (divmod(case, len(second.letters)) for case in cases.tolist())
    signs = np.array([_sign_of_letters(first.letters[i], second.letters[j]) for i, j in places], dtype=float)
    a, b = first.frequency - 0.5, signs[codes] * (second.frequency - 0.5)
    telling, group = np.minimum(abs(a), abs(b)) > 0.1, np.zeros(len(a), dtype=int) if group is None else group
    opposite, total = (np.bincount(group, flags, 1) for flags in (telling & (a * b < 0), telling))
    return (opposite >= LEAST_OPPOSITE) & (opposite > MOST_OPPOSITE * total)


@functools.lru_cache(maxsize=1 << 16)
def _sign_of_letters(first: Letters, second: Letters) -> int:
    """The sign where the letters alone settle it, or 0."""
    plain = first.single_base and second.single_base
    return _rule(first, second, Evidence(0, True, False, False), "drop").sign if plain else 0


@functools.lru_cache(maxsize=1 << 16)
def _case(first: Letters, second: Letters, flags: int, policy: Policy) -> Match:
    clear, same_side, *rest = (bool(flags >> bit & 1) for bit in range(5))
    return _rule(first, second, Evidence(clear * (1 if same_side else -1), *rest), policy)


def _rule(first: Letters, second: Letters, evidence: Evidence, policy: Policy) -> Match:
    if not (first.valid and second.valid):
        return Match(0, "an allele is missing or invalid", False)
    if first.coded or second.coded:
        return _by_letters(_as_codes(first), _as_codes(second), evidence, swap_needs_frequency=False)
    if not (first.other and second.other):
        return _one_allele(*((first, second) if first.other else (second, first)), evidence, policy)
    if not (first.single_base and second.single_base):
        # T/TA and TA/T can be an insertion and a deletion at one site.
        return _by_letters(first, second, evidence, swap_needs_frequency=True)
    sign = _sign(first, second)
    if not first.palindromic:
        flipped = _sign(first, (second.effect.translate(COMPLEMENT), second.other.translate(COMPLEMENT)))
        return Match(sign) if sign else Match(flipped, "" if flipped else MISMATCH, False)
    if not sign:
        return Match(0, MISMATCH, False)
    if policy == "drop":
        return Match(0, "palindromic")
    if policy == "forward":
        contradicted = evidence.sign == -sign
        return (
            Match(0, "palindromic, and the frequencies contradict the forward strand") if contradicted else Match(sign)
        )
    if evidence.sign:
        return Match(evidence.sign)
    if evidence.missing:
        return Match(0, "palindromic, without a usable frequency")
    return Match(0, "palindromic, with a frequency near one half or unlike the other study's")


def _sign(first: tuple[str, str], second: tuple[str, str]) -> int:
    return 1 if first == second else -1 if first == second[::-1] else 0


def _by_letters(
    ours: tuple[str, str], theirs: tuple[str, str], evidence: Evidence, swap_needs_frequency: bool
) -> Match:
    sign = _sign(ours, theirs) if all(ours + theirs) else 0
    if not sign:
        return Match(0, MISMATCH, False)
    apart = evidence.apart if sign > 0 else evidence.apart_if_swapped
    if apart or evidence.sign == -sign or (sign < 0 and swap_needs_frequency and not evidence.sign):
        return Match(0, "an indel whose frequencies do not confirm the match", sign > 0)
    return Match(sign)


def _as_codes(record: Letters) -> tuple[str, str]:
    """I for the longer allele and D for the shorter. Two empty codes mean that it is no indel."""
    if record.coded:
        effect, other = record.effect[:1], record.other[:1]
        opposite = {"I": "D", "D": "I"}
        codes = (
            opposite.get(other, "") if effect == "R" else effect,
            opposite.get(effect, "") if other == "R" else other,
        )
        return codes if set(codes) == {"I", "D"} else ("", "")
    longer = len(record[0].strip("-")) - len(record[1].strip("-"))
    return ("", "") if not longer or not record.other else ("I", "D") if longer > 0 else ("D", "I")


def _one_allele(fuller: Letters, lone: Letters, evidence: Evidence, policy: Policy) -> Match:
    """With one allele the strand cannot be checked, so the frequencies must agree."""
    sign = 1 if lone.effect == fuller.effect else -1 if lone.effect == fuller.other else 0
    if not sign:
        return Match(0, MISMATCH, False)
    if fuller.palindromic:
        return Match(0, "palindromic, and a study has no other allele")
    if evidence.sign == sign or (policy == "forward" and evidence.sign == 0 and fuller.single_base):
        return Match(sign)
    return Match(0, "a study has no other allele, and the frequencies do not confirm the match")
