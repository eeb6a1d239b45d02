"""Checks on options, each naming the option and what it allows."""

import numbers
from typing import Any


def one_of(option: str, value: Any, *choices: Any) -> Any:
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        raise ValueError(f"{option} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def whole_number(option: str, value: Any, least: int, most: int, *, or_zero: bool = False) -> int:
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not (whole and (least <= value <= most or (or_zero and value == 0))):
        allowed = f"{'0 or ' if or_zero else ''}a whole number from {least:,} to {most:,}"
        raise ValueError(f"{option} must be {allowed}, not {value!r}.")
    return int(value)


def replicates(option: str, value: Any, least: int = 2) -> int:
    return whole_number(option, value, least, 1_000_000, or_zero=True)


def between(option: str, value: Any, low: float, high: float, *, ends: bool = False) -> float:
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (real and (low < value < high or (ends and value in (low, high)))):
        allowed = f"from {low:g} to {high:g}" if ends else f"between {low:g} and {high:g}"
        raise ValueError(f"{option} must be a number {allowed}, not {value!r}.")
    return float(value)


def seed_number(value: Any) -> int:
    return whole_number("seed", value, 0, 2**63 - 1)
