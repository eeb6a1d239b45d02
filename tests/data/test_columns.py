"""What a batch carries beside its effects, and how a table's pairs are stored."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import close

import torchmr as mr


@pytest.fixture
def frame():
    generator, rows = np.random.default_rng(0), 7
    columns = {"exposure": list("aaabbbb"), "outcome": "y", "snp": [f"rs{i}" for i in range(rows)]}
    columns |= {"chrom": list("112X222"), "effect_allele": list("ACGTACG"), "other_allele": list("GTACGTA")}
    for name in ("exposure", "middle", "outcome"):
        columns |= {f"beta_{name}": generator.normal(size=rows), f"se_{name}": generator.uniform(0.1, 0.2, rows)}
        columns |= {f"n_{name}": generator.uniform(1e4, 1e5, rows), f"eaf_{name}": generator.uniform(size=rows)}
    return pd.DataFrame(columns | {"pos": 249_000_001 + np.arange(rows), "scale_outcome": "log_odds"})


@pytest.mark.parametrize("kind", ["pairs", "grouped", "traits"])
def test_annotations_survive_indexing_collating_and_narrowing(frame, kind):
    if kind == "pairs":
        frame, data = frame.drop(columns=frame.filter(like="middle")), mr.Pairs.from_frame(frame)
    elif kind == "grouped":
        data = mr.GroupedPairs.from_frame(frame, {"middle": 0, "outcome": 1})
    else:
        data = mr.Traits.from_frame(frame)
        assert data.scales == (None, None, "log_odds")
    for each in (data, data[[0, 1]], mr.collate([data[0], data[1]]), data.to(torch.float32)):
        table = each.to_frame()
        pd.testing.assert_frame_equal(table, frame[table.columns], check_dtype=False, rtol=1e-6)
        assert set(table) == set(frame)
        assert table.pos.tolist() == frame.pos.tolist()


def test_a_column_of_other_things_under_an_annotations_name_is_left_out(frame):
    pairs = mr.Pairs.from_frame(frame.assign(pos="chr1:5", eaf_exposure="common"))
    assert (pairs.pos, pairs.eaf_exposure, pairs.eaf_outcome.shape) == (None, None, (2, 4))


def test_traits_take_sizes_and_scales_for_each_trait():
    traits = mr.Traits(torch.ones(5, 2), 0.1, n=[1000, 2000], scales=[None, "log_odds"], ld=torch.eye(5))
    assert traits.to_frame().n_trait_2.tolist() == [2000] * 5
    assert mr.MultivariableIVW()(traits).n_snps == 5
    with pytest.raises(ValueError, match="outcome_scale must be one of"):
        mr.Pairs([1.0], 1, [1.0], 1, outcome_scale="odds")


def test_reading_a_column_changes_nothing(frame):
    pairs = mr.Pairs.from_frame(frame)

    def state():
        widths = [block["mask"].shape for block in pairs.blocks(4, 1, True)]
        return widths, pairs.labels["snp"].codes.tolist(), mr.fit(pairs, ["ivw", "weighted_median"]).to_csv()

    before = state()
    for name in pairs.COLUMNS:
        getattr(pairs, name)
    pairs.to_frame()
    assert state() == before
    assert before[0] == [(1, 4), (1, 3)]


def test_a_tables_column_takes_edits_and_gradients(frame):
    pairs = mr.Pairs.from_frame(frame)
    before = mr.IVW()(pairs).estimate
    pairs.beta_outcome.mul_(2).requires_grad_()
    after = mr.IVW()(pairs.to("cpu")).estimate
    close(after, 2 * before)
    after.sum().backward()
    close((pairs.beta_outcome.grad * pairs.beta_outcome).nansum(1), after)
    pairs.mask[1, 0] = False
    assert mr.IVW()(pairs).n_snps.tolist() == [3, 3]
