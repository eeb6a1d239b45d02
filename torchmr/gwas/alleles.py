"""The one rule for whether two records describe the same variant, and with which sign."""

import math
import re
from typing import Literal, NamedTuple

Policy = Literal["frequency", "forward", "drop"]

COMPLEMENT = str.maketrans("ACGT", "TGCA")
CLEAR = 0.08 - 1e-9  # a frequency at least this far from one half tells the alleles apart
CLOSE = 0.2  # the most by which two studies' frequencies of one allele may differ
MISMATCH = "alleles do not match"


class Record(NamedTuple):
    effect: str  # "" is missing
    other: str
    frequency: float

    @property
    def palindromic(self) -> bool:
        return len(self.effect) == 1 and self.effect in "ACGT" and self.other == self.effect.translate(COMPLEMENT)

    @property
    def single_base(self) -> bool:
        return all(allele in ("A", "C", "G", "T") for allele in self[:2])

    @property
    def coded(self) -> bool:
        return any(re.fullmatch(r"[IDR]\d*", allele) for allele in self[:2])

    @property
    def valid(self) -> bool:
        sequences = all(re.fullmatch(r"[ACGT]*|-|[ID]\d*|R", allele) for allele in self[:2])
        return bool(self.effect) and self.effect != self.other and sequences


class Match(NamedTuple):
    sign: int  # what the second record's effect is multiplied by; 0 if there is no safe answer
    reason: str = ""
    exact: bool = True  # False if it took the other strand


def match(first: Record, second: Record, policy: Policy = "frequency") -> Match:
    """The answer does not depend on which record comes first."""
    if not (first.valid and second.valid):
        return Match(0, "an allele is missing or invalid", False)
    if first.coded or second.coded:
        return _by_letters(_as_codes(first), _as_codes(second), first, second, swap_needs_frequency=False)
    if not (first.other and second.other):
        return _one_allele(*((first, second) if first.other else (second, first)), policy)
    if not (first.single_base and second.single_base):
        # T/TA and TA/T can be an insertion and a deletion at one site.
        return _by_letters(first[:2], second[:2], first, second, swap_needs_frequency=True)
    sign = _sign(first[:2], second[:2])
    if not first.palindromic:
        flipped = _sign(first[:2], (second.effect.translate(COMPLEMENT), second.other.translate(COMPLEMENT)))
        return Match(sign) if sign else Match(flipped, "" if flipped else MISMATCH, False)
    if not sign:
        return Match(0, MISMATCH, False)
    if policy == "drop":
        return Match(0, "palindromic")
    inferred = _by_frequency(first, second)
    if policy == "forward":
        return (
            Match(0, "palindromic, and the frequencies contradict the forward strand")
            if inferred == -sign
            else Match(sign)
        )
    if inferred:
        return Match(inferred)
    if math.isnan(first.frequency + second.frequency):
        return Match(0, "palindromic, without a usable frequency")
    return Match(0, "palindromic, with a frequency near one half or unlike the other study's")


def _sign(first: tuple[str, str], second: tuple[str, str]) -> int:
    return 1 if first == second else -1 if first == second[::-1] else 0


def _by_frequency(first: Record, second: Record) -> int:
    """The sign that the frequencies alone give, or 0."""
    a, b = first.frequency - 0.5, second.frequency - 0.5
    if not (abs(a) >= CLEAR and abs(b) >= CLEAR and abs(abs(a) - abs(b)) <= CLOSE):
        return 0
    return 1 if a * b > 0 else -1


def _by_letters(
    ours: tuple[str, str], theirs: tuple[str, str], first: Record, second: Record, swap_needs_frequency: bool
) -> Match:
    sign, inferred = _sign(ours, theirs) if all(ours + theirs) else 0, _by_frequency(first, second)
    if not sign:
        return Match(0, MISMATCH, False)
    apart = abs(first.frequency - 0.5 - sign * (second.frequency - 0.5)) > CLOSE
    if apart or inferred == -sign or (sign < 0 and swap_needs_frequency and not inferred):
        return Match(0, "an indel whose frequencies do not confirm the match", sign > 0)
    return Match(sign)


def _as_codes(record: Record) -> tuple[str, str]:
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


def _one_allele(fuller: Record, lone: Record, policy: Policy) -> Match:
    """With one allele the strand cannot be checked, so the frequencies must agree."""
    sign = 1 if lone.effect == fuller.effect else -1 if lone.effect == fuller.other else 0
    if not sign:
        return Match(0, MISMATCH, False)
    if fuller.palindromic:
        return Match(0, "palindromic, and a study has no other allele")
    inferred = _by_frequency(fuller, lone)
    if inferred == sign or (policy == "forward" and inferred == 0 and fuller.single_base):
        return Match(sign)
    return Match(0, "a study has no other allele, and the frequencies do not confirm the match")
