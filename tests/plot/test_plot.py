import io

import numpy as np
import pandas as pd
import pytest
from helpers import close, random_effects
from matplotlib import pyplot
from scipy import stats

import torchmr as mr
from torchmr import plot

NAMES = ["$\\broken{$", "long " * 60]


@pytest.fixture(autouse=True)
def closed():
    pyplot.close("all")
    yield
    pyplot.close("all")


@pytest.fixture(scope="module")
def pairs():
    x, sx, y, sy = random_effects(2, 60)
    y[1, 4] = np.nan
    return mr.Pairs(x, sx, y, sy, exposure=NAMES, outcome="y", snp=[f"rs{i}" for i in range(60)])


@pytest.fixture(scope="module")
def sources(pairs):
    pcmr, lova = mr.PCMR(n_boot=50, n_null=0)(pairs), mr.LOVA(n_perm=0)(pairs)
    groups = mr.Int2MR(target_ess=100)(mr.simulate.int2mr(2).data)
    flow = mr.FlowMR(target_ess=50)(mr.simulate.flowmr(2, variants=200).data)
    own = {"clusters": pcmr, "bootstrap": pcmr, "valid_set": lova, "direct_effects": lova}
    return dict.fromkeys(plot.__all__, mr.IVW()(pairs)) | own | {"groups": groups, "paths": flow, "traces": flow}


def labelled(ax):
    return dict(zip(*ax.get_legend_handles_labels()[::-1], strict=True))


@pytest.mark.parametrize("name", [name for name in plot.__all__ if name not in ("correlations", "manhattan")])
def test_every_picture_draws_on_the_given_axes_or_its_own(name, sources):
    """test_ldsc.py and test_cis.py have the other two."""
    chosen = {} if name in ("heat_map", "volcano") else {"pair": 0}
    given = pyplot.subplots(1, 2)[1][1]
    assert getattr(plot, name)(sources[name], ax=given, **chosen) is given
    assert len(pyplot.get_fignums()) == 1
    ax = getattr(plot, name)(sources[name], **chosen)
    ax.figure.savefig(io.BytesIO(), dpi=30)
    assert ax.get_title("left")
    assert ax.lines or ax.images or ax.patches


def test_scatter_shows_the_chosen_pair_and_each_line(pairs):
    table = mr.fit(pairs, ["ivw", "egger"]).sort_values("estimate")
    ax, rows = (
        plot.scatter(table, data=pairs, pair=(NAMES[1], "y")),
        table[table.exposure == NAMES[1]].set_index("method"),
    )
    x, y = (column[1][pairs.beta_outcome[1].isfinite()] for column in (pairs.beta_exposure, pairs.beta_outcome))
    close(ax.lines[1].get_xydata().T, np.stack([x.abs(), y * x.sign()]))
    for label, line in labelled(ax).items():
        row, ((_, start), (end, height)) = rows.loc[label.split(":")[0]], line.get_xydata()
        close([start, (height - start) / end], [np.nan_to_num(row.intercept), row.estimate])
    assert len({line.get_linestyle() for line in labelled(ax).values()}) == 2


def test_groups_of_variants_are_the_methods_own(sources):
    valid = sources["valid_set"].valid[1]
    marks = labelled(plot.valid_set(sources["valid_set"], pair=1))[f"valid: {valid.sum()} variants"]
    close(marks.get_xdata(), sources["valid_set"].data.beta_exposure[1][valid].abs())
    second = (sources["clusters"].membership[1, :, 1] > 0.5).sum()
    assert f"cluster 2: {second} variants" in labelled(plot.clusters(sources["clusters"], pair=1))


def test_the_tipping_line_is_where_the_estimate_is_zero(pairs):
    analysis = mr.Sensitivity(mr.IVW()(pairs))
    line = plot.sensitivity(analysis, pair=1).collections[-1].get_paths()[0].vertices
    close(analysis(line[:, :1], line[:, 1:], 0.5, 0.5).estimate[:, 1], 0, atol=1e-6)


def test_the_heat_map_holds_signed_z_scores():
    table = mr.fit(mr.Pairs(*random_effects(3, 1, 9)[:2], *random_effects(1, 2, 9, seed=1)[2:]), "ivw")
    z = np.sign(table.estimate) * stats.norm.isf(table.pvalue / 2)
    close(plot.heat_map(table).images[0].get_array().data, z.to_numpy())


def test_a_picture_that_cannot_be_drawn_says_why(pairs, sources):
    for draw, message in (
        (lambda: plot.scatter(sources["scatter"]), "2 pairs. Choose one"),
        (lambda: plot.scatter(sources["scatter"], pair=5), "no pair 5"),
        (lambda: plot.funnel(mr.fit(pairs[0], "ivw")), "pass data=pairs"),
        (lambda: plot.clusters(sources["scatter"], pair=0), "needs a result of pcmr"),
        (lambda: plot.valid_set(mr.LOVA(n_perm=0)(pairs[0], brief=True)), "without brief"),
        (lambda: plot.leave_one_out(mr.IVW()(mr.simulate.lova(ld=0.3).data)), "independent"),
        (lambda: plot.scatter([mr.IVW()(pairs[0]), mr.Egger()(pairs[1])]), "same data"),
        (lambda: plot.forest(sources["scatter"].to_frame().assign(pair=0)), "2 pairs"),
        (lambda: plot.volcano(pd.DataFrame({"a": [1]})), "not a results table"),
    ):
        with pytest.raises(ValueError, match=message):
            draw()
