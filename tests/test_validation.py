"""A small, seeded run of scripts/validate. The slowest studies have their own tests beside their methods'."""

import pytest
import torch

from validation.cells import Cell, Size
from validation.studies import STUDIES

SHARES = {
    "pcmr-causality": 0.04,
    "lova": 0.02,
    "int2mr": 0.05,
    "flowmr-real": 0.05,
    "sensitivity": 0.1,
    "beyond-pairs": 0.05,
}


@pytest.mark.parametrize("name", SHARES)
def test_a_small_study_meets_its_requirements(name):
    cells = list(STUDIES[name](Size(SHARES[name])))
    # Among so many small cells, a few would stray by two errors.
    assert [str(cell) for cell in cells if not cell.within(3)] == []


def test_a_requirement_allows_two_monte_carlo_errors():
    def rate(count):
        return Cell("", "", "", torch.arange(1000) < count, None, 0.05)

    assert [rate(63).met, rate(64).met] == [True, False]
    assert "6.4% ± 0.8 | ≤ 5% **missed**" in str(rate(64))
