"""Pairs from tensors and frames, and results as tables and text."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import EFFECTS, close, effects, random_effects
from hypothesis import given, settings
from hypothesis import strategies as st

import torchmr as mr

STANDARD = "exposure outcome method term n_snps estimate se ci_low ci_high pvalue neg_log10_p status".split()  # noqa: SIM905


def frame_of(sizes, seed=0):
    values = random_effects(sum(sizes), seed=seed)
    frame = pd.DataFrame({name: value.numpy() for name, value in zip(EFFECTS, values, strict=True)})
    frame.insert(0, "snp", [f"rs{i}" for size in sizes for i in range(size)])
    return frame.assign(exposure=np.repeat([f"e{i}" for i in range(len(sizes))], sizes), outcome="o")


def test_tensors_arrays_lists_and_columns_agree():
    frame = frame_of([9])
    wanted = mr.IVW()(mr.Pairs.from_frame(frame)).estimate
    for convert in (
        lambda c: c,
        np.array,
        list,
        lambda c: torch.tensor(c.tolist(), dtype=torch.float64),
        lambda c: c.astype("Float64"),
        lambda c: c.to_numpy()[::-1],
    ):
        close(mr.IVW()(mr.Pairs(*(convert(frame[name]) for name in EFFECTS))).estimate, wanted)


def test_missing_values_in_any_container_are_left_out():
    for y in (
        pd.Series([1, None, 3], dtype="Float64"),
        np.ma.masked_equal([1.0, 9.0, 3.0], 9),
        [1, None, 3],
        np.ma.masked_equal([1, 9, 3], 9),
    ):
        result = mr.IVW()(mr.Pairs([1, 2, 3], 0.1, y, 0.1))
        assert (result.estimate.item(), result.n_snps.item(), result.n_dropped.item()) == (pytest.approx(1), 2, 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"beta_outcome": np.ones(4)}, r"beta_outcome .* has 4 along snp where the others have 5"),
        ({"beta_outcome": np.ones((5, 1))}, "beta_outcome"),
        ({"beta_outcome": 1.0}, "beta_outcome must have the shape"),
        ({"se_exposure": np.ones((3, 5)), "se_outcome": np.ones((2, 5))}, r"do not broadcast.*se_exposure \[3, 5\]"),
        ({"se_outcome": ["a"] * 5}, "se_outcome must be a rectangular array of numbers"),
        ({"beta_exposure": [[1, 2], [3]]}, "pad with NaN"),
        ({"mask": [0.5] * 5}, "mask must be True"),
        ({"ld": np.eye(4)}, "ld"),
        ({"snp": ["a", "b"]}, "snp"),
        ({"se_outcome": np.ones((5, 1))}, "se_outcome is a column"),
        ({"exposure": ["bmi"] * 5}, "use from_frame"),
        ({"beta_outcome": [torch.ones(5, requires_grad=True)]}, "torch.stack"),
        ({"beta_exposure": pd.Series(np.ones(5)), "se_outcome": pd.Series(np.ones(5))[::-1]}, "different indexes"),
        (
            {"se_outcome": pd.Series(1.0, list("abcde")), "ld": pd.DataFrame(np.eye(5), list("bacde"), list("bacde"))},
            "different indexes",
        ),
        ({"se_outcome": None}, "se_outcome"),
        ({"beta_exposure": torch.ones(5), "beta_outcome": torch.ones(5, device="meta")}, "several devices"),
        (
            {"beta_exposure": pd.Series(1.0, list("abcde")), "beta_outcome": pd.Series(1.0, list("edcba"))},
            "different indexes",
        ),
    ],
)
def test_mismatched_inputs_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        mr.Pairs(**dict.fromkeys(EFFECTS, np.ones(5)) | change)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 120), min_size=1, max_size=8), st.integers(0, 1000))
def test_a_shuffled_ragged_table_gives_each_pairs_own_answer(sizes, seed):
    frame = frame_of(sizes, seed).sample(frac=1, random_state=seed)
    pairs = mr.Pairs.from_frame(frame)
    table = mr.fit(pairs, "ivw")
    assert table.exposure.tolist() == frame.exposure.unique().tolist()
    for row in table.itertuples():
        own = frame[frame.exposure == row.exposure]
        close(row.estimate, mr.IVW()(mr.Pairs(*(own[name] for name in EFFECTS))).estimate)
    last = mr.fit(pairs[-1:], "ivw")
    # Asking for a tensor pads the data, which must change nothing.
    assert pairs.mask.sum(1).tolist() == table.n_snps.tolist()
    pd.testing.assert_frame_equal(mr.fit(pairs, "ivw"), table)
    pd.testing.assert_frame_equal(mr.fit(pairs[-1:], "ivw"), last)
    pd.testing.assert_frame_equal(mr.fit(pairs.to_frame(), "ivw"), table)


def test_one_long_pair_does_not_pad_the_others():
    pairs = mr.Pairs.from_frame(frame_of([3] * 5000 + [5000]))
    assert sum(block["beta_exposure"].numel() for block in pairs.blocks(10**9, 1, True)) == 20_000


def test_gradients_reach_the_tensors_of_a_table():
    pairs = mr.Pairs.from_frame(frame_of([4, 2]))
    pairs.beta_outcome.requires_grad_()
    mr.IVW()(pairs).estimate.sum().backward()
    assert ((pairs.beta_outcome.grad != 0) == pairs.mask).all()


def test_a_grid_keeps_its_names_and_is_indexed_like_a_tensor():
    x, sx, *_ = random_effects(2, 1, 8)
    *_, y, sy = random_effects(1, 3, 8)
    grid = mr.Pairs(x, sx, y, sy, exposure=[["a"], ["b"]], outcome=["p", "q", "r"])
    table = mr.fit(grid, "ivw")
    assert (table.exposure + table.outcome).tolist() == ["ap", "aq", "ar", "bp", "bq", "br"]
    assert grid.beta_exposure is x
    pd.testing.assert_frame_equal(mr.fit(grid[1, 1:], "ivw"), table[4:].reset_index(drop=True))
    pd.testing.assert_frame_equal(
        mr.fit(mr.Pairs(x, sx, y, sy)[1, 1:], "ivw").iloc[:, :2], pd.DataFrame({"exposure": 1, "outcome": [1, 2]})
    )


def test_flat_lists_of_names_follow_their_own_input():
    x, sx, *_ = random_effects(3, 1, 8)
    *_, y, sy = random_effects(1, 3, 8)
    table = mr.fit(mr.Pairs(x, sx, y, sy, exposure=list("abc"), outcome=list("pqr")), "ivw")
    assert (table.exposure + table.outcome).tolist() == [a + b for a in "abc" for b in "pqr"]


def test_pairs_that_differ_only_in_their_mask_stay_apart_in_a_table():
    x, sx, y, sy = random_effects(20)
    assert len(mr.fit(mr.Pairs(x, sx, y, sy, torch.stack([x > 0, x < 0])).to_frame(), "ivw")) == 2


def test_a_column_cannot_be_replaced_unnoticed():
    pairs = mr.Pairs(*random_effects(5))
    with pytest.raises(AttributeError, match="new Pairs"):
        pairs.beta_outcome = -pairs.beta_outcome
    with pytest.raises(TypeError, match="floating"):
        pairs.to(torch.int64)


def test_the_results_table():
    frame = frame_of([30, 3, 25])
    table = mr.fit(frame, ["IVW", mr.PCMR(n_boot=0)], seed=5)
    assert list(table)[:12] == STANDARD
    assert table.exposure.tolist() == ["e0"] * 5 + ["e1"] * 5 + ["e2"] * 5
    assert table.term[:5].tolist() == ["causal", "causal", "cluster_1", "cluster_2", "single"]
    assert table.status[5:10].tolist() == ["ok"] + ["too_few_variants"] * 4
    assert table.attrs["settings"]["pcmr"]["seed"] == 5
    assert table.select_dtypes(exclude="number").columns.tolist() == [
        "exposure",
        "outcome",
        "method",
        "term",
        "status",
        "estimator",
        "preferred",
    ]
    close(table.neg_log10_p.to_numpy(copy=True), -np.log10(table.pvalue.to_numpy()))


def test_one_method_with_two_sets_of_options_gets_two_names():
    assert mr.fit(frame_of([9]), ["ivw", mr.IVW("fixed"), "ivw"]).method.tolist() == ["ivw", "ivw(effects='fixed')"]


def test_wrong_calls_to_fit():
    with pytest.raises(ValueError, match="no method 'ivv'"):
        mr.fit(frame_of([9]), "ivv")
    with pytest.raises(ValueError, match="at least one"):
        mr.fit(frame_of([9]), [])
    with pytest.warns(UserWarning, match="uses the background"):
        mr.fit(frame_of([9]), "ivw", background=frame_of([9]))


def test_per_variant_output_follows_the_variants():
    frame = frame_of([12, 3, 40])
    frame.loc[2, "se_outcome"] = 0
    model = mr.PCMR(n_boot=0)
    variants = model(mr.Pairs.from_frame(frame)).to_variant_frame()
    assert list(variants) == ["exposure", "outcome", "snp", "membership_1", "membership_2", "direct_prob"]
    assert variants.snp.tolist() == [f"rs{i}" for i in [0, 1, *range(3, 12), *range(40)]]
    membership = model(mr.Pairs(*(frame[name][:12] for name in EFFECTS))).membership
    assert membership[2].isnan().all()
    close(membership[torch.arange(12) != 2, 0], variants.membership_1[:11].tolist())


def test_summaries_are_short_and_keep_names_as_text():
    name = "<script>alert(1)</script>\x1b[2J"
    result = mr.IVW()(mr.Pairs(*random_effects(25, 9), exposure=name))
    assert "15 more pairs" in repr(result)
    assert "\x1b" not in repr(result)
    assert "<script>" not in result._repr_html_()
    assert "&lt;script&gt;" in result._repr_html_()
    assert result.summary(None).count("Cochran's Q") == 25


def test_pairs_with_the_same_names_are_summarised_apart():
    result = mr.IVW()(mr.Pairs(*random_effects(3, 9), exposure="a", outcome="b"))
    assert result.summary().count("a -> b") == 3


def test_a_p_value_below_the_smallest_float_is_printed_from_its_logarithm():
    result = mr.IVW()(mr.Pairs([1.0], [0.1], [50.0], [1.0]))
    assert "2.16e-545" in result.summary()


def test_a_result_says_what_it_has():
    result = mr.PCMR(n_boot=0)(mr.Pairs(*random_effects(20)))
    assert {"estimate", "slopes", "membership", "aic"} <= set(dir(result))
    with pytest.raises(AttributeError, match="dir"):
        _ = result.slope
    with pytest.raises(KeyError, match="cluster_2"):
        result["cluster_3"]
    assert math.isnan(result.se)


def test_the_simulator_follows_its_design():
    simulation = mr.simulate.pcmr(300, effect=0.2, pleiotropic_share=0.4, pleiotropic_effect=0.5, background=200)
    x, sx, y, _ = effects(simulation.data)
    kept, truth = simulation.data.mask, simulation.truth
    assert 95 < kept.sum(1).double().mean() < 106
    assert ((x / sx)[kept].abs() > 5.45).all()
    close([truth[name][kept].double().mean() for name in ("pleiotropic", "direct")], [0.4, 0.03], atol=0.01)
    # Noise in x shrinks a slope by var(β)/var(x) = 10/11.
    for group, slope in ((kept & truth["pleiotropic"], 0.7), (kept & ~truth["pleiotropic"], 0.2)):
        close((x * y)[group].sum() / x[group].square().sum(), slope * 10 / 11, atol=0.005)
    first = mr.simulate.pcmr(1, effect=0.2, pleiotropic_share=0.4, pleiotropic_effect=0.5).data
    assert torch.equal(first.beta_outcome[0], y[0][kept[0]])
    background = simulation.background
    assert ((background.beta_exposure / background.se_exposure)[background.mask].abs() < 0.675).all()
