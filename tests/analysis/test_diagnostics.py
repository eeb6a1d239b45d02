import pandas as pd
import pytest
import torch
from helpers import classic, close, effects, expected, random_effects

import torchmr as mr
from torchmr import diagnostics


def test_heterogeneity():
    for method, reference, p in (("ivw", "cochran_q", "pval"), ("egger", "egger", "q_pval")):
        for (dataset, _), values in expected(reference).items():
            row = diagnostics.heterogeneity(classic(dataset)).set_index("method").loc[method]
            close([row.q, row.q_pvalue], [values["q"], values[p]], rtol=1e-6, atol=0)
            assert row.df == values.get("df", row.df)
            close(row.i2, max(0, 1 - row.df / values["q"]), rtol=1e-7)


@pytest.mark.parametrize("column", ["mean_f", "i2_gx", "i2_gx_unweighted"])
def test_strength(column):
    for (dataset, _), values in expected(column).items():
        close(diagnostics.strength(classic(dataset))[column][0], *values.values(), rtol=1e-8)


def test_single_variants():
    for method, column in (("wald_ratio", "se"), ("wald_ratio_second_order", "se_second_order")):
        for (dataset, _), values in expected(method).items():
            row = diagnostics.single_variant(classic(dataset)).iloc[0]
            close([row.estimate, row[column]], [values["beta"], values["se"]], rtol=1e-8)


def test_leave_one_out():
    for (dataset, _), values in expected("leave_one_out").items():
        table = diagnostics.leave_one_out(classic(dataset))
        for k in range(3):
            wanted = [values[f"{name}_{k + 1}"] for name in ("beta", "se", "pval")]
            close(table.loc[k, ["estimate", "se", "pvalue"]].tolist(), wanted, rtol=1e-6, atol=0)


def test_leaving_out_a_dominant_variant_loses_no_digits():
    x, sx, y, sy = random_effects(6)
    sy[2] = 1e-12
    close(
        diagnostics.leave_one_out(mr.Pairs(x, sx, y, sy)).estimate[2],
        mr.IVW()(mr.Pairs(x, sx, y, sy, sy > 1e-9)).estimate,
    )


def test_steiger():
    for (dataset, _), values in expected("steiger").items():
        row = diagnostics.steiger(classic(dataset)).iloc[0].rename({"pvalue": "pval"})
        close([float(row[name]) for name in values], list(values.values()), rtol=1e-6, atol=0)
    for (dataset, _), values in expected("steiger_filtering").items():
        pairs = classic(dataset)
        close(diagnostics.steiger_variants(pairs).pvalue[0], values["pval_1"], rtol=1e-6)
        assert mr.IVW()(diagnostics.steiger_filter(pairs)).n_snps == values["n_correct_direction"]
        assert mr.IVW()(diagnostics.steiger_filter(pairs, 0.05)).n_snps > values["n_correct_direction"]
        assert pairs.mask.all()


def test_steiger_keeps_a_variant_whose_p_underflows_and_needs_sample_sizes():
    values = ([1.0, 0.01], 0.01, [0.1, 0.05], 0.01)
    row = diagnostics.steiger(mr.Pairs(*values, n_exposure=1e5, n_outcome=1e5)).iloc[0]
    assert (row.correct_direction, row.pvalue) == (True, 0)
    assert 324 < row.neg_log10_p < 1e4
    with pytest.raises(ValueError, match="sample sizes"):
        diagnostics.steiger(mr.Pairs(*values))


@pytest.mark.parametrize("name", sorted(set(diagnostics.__all__) - {"steiger_filter"}))
def test_a_ragged_batch_gives_each_pairs_own_rows(name):
    mask = torch.arange(40) < torch.tensor([[40], [0], [1], [2], [9]])
    pairs = mr.Pairs(
        *effects(mr.Pairs(*random_effects(5, 40))), mask, n_exposure=1e5, n_outcome=1e5, exposure=list("abcde")
    )
    table = getattr(diagnostics, name)(pairs)
    for row, exposure in enumerate("abcde"):
        alone = getattr(diagnostics, name)(pairs[row])
        pd.testing.assert_frame_equal(
            table[table.exposure == exposure].reset_index(drop=True), alone, check_dtype=False
        )
