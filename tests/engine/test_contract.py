"""The seven promises that every method makes, checked for every entry of the registry."""

import io
import math
import pickle
import sys

import pandas as pd
import pytest
import torch
from contract_cases import CASES, answer, error
from helpers import close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torchmr as mr
from torchmr.inference import execution
from torchmr.methods.cause import method as cause
from torchmr.methods.pcmr import pleiotropy

SIZES = (60, 14, 33, 60, 21)


@pytest.fixture(autouse=True)
def little_work(monkeypatch):
    """The promises do not depend on how far these methods refine their answers."""
    monkeypatch.setattr(pleiotropy, "MOST_SETS", 10)
    monkeypatch.setattr(cause, "FIRST_SIZES", (16, 32, 12))
    monkeypatch.setattr(cause, "LAST_MOVE", 0.5)


@pytest.fixture(params=list(CASES))
def case(request):
    return CASES[request.param]


@pytest.fixture
def model(case):
    return mr.METHODS[case.method](**case.options)


@pytest.fixture
def point(case):
    if case.monte_carlo:
        pytest.skip("the method's Laplace case covers this")
    return mr.METHODS[case.method](**case.options | case.point)


def test_every_registry_entry_has_a_case():
    # test_cohort.py checks the promises for individual-level data.
    assert {case.method for case in CASES.values()} | {"tsls"} == set(mr.METHODS)


def ragged(case, device="cpu"):
    columns = {name: value.to(device) for name, value in case.kind.columns(len(SIZES), max(SIZES)).items()}
    return columns, torch.arange(max(SIZES), device=device) < torch.tensor(SIZES, device=device)[:, None]


def agree(actual, wanted, rows=slice(None), rtol=1e-7):
    """Every column of every term is the same, for the `rows` of `actual`."""
    for term, columns in wanted.terms.items():
        if wanted.settings.get("inference") == "hmc":
            # Four Monte Carlo errors of a difference, at 100 effective draws each.
            estimate, se = (actual.terms[term][name][rows].cpu().view_as(columns[name]) for name in ("estimate", "se"))
            assert ((estimate - columns["estimate"].cpu()).abs() <= 0.57 * se).all()
            close(se, columns["se"], rtol=0.5)
            continue
        for column, values in columns.items():
            scale = values.detach().double().nan_to_num(0, 0, 0).abs().max().item() if "pvalue" not in column else 0
            close(actual.terms[term][column][rows], values, rtol=rtol * (1 if scale else 1e3), atol=rtol * scale)


def per_snp(flags, like):
    return flags.view(*flags.shape, *[1] * (like.ndim - flags.ndim))


# 1. A pair's answer is its own.


def test_a_pair_alone_matches_it_in_a_ragged_batch(case, model, device):
    columns, mask = ragged(case, device)
    together = model(case.kind.build(columns, mask), seed=3)
    assert (together.status == mr.Status.OK).all()
    assert together.n_snps.tolist() == list(SIZES)
    for row, size in enumerate(SIZES):
        alone = model(case.kind.build({name: value[row, :size] for name, value in columns.items()}), seed=3)
        assert answer(alone).shape == ()
        agree(together, alone, row)


@pytest.mark.parametrize("filler", [math.nan, math.inf, 0.0, -7.0])
def test_padding_changes_nothing_wherever_it_is(case, model, filler):
    columns = case.kind.columns(2, 30)
    mask = (torch.arange(45) % 3 != 1).expand(2, -1)
    padded = {name: value.new_full((2, 45, *value.shape[2:]), filler) for name, value in columns.items()}
    for name, value in columns.items():
        padded[name][mask] = value.flatten(0, 1)
    result = model(case.kind.build(padded, mask))
    agree(result, model(case.kind.build(columns)))
    assert result.n_dropped.tolist() == [0, 0]


def test_chunks_and_batch_order_change_nothing(case, model, monkeypatch):
    data = case.kind.build(*ragged(case))
    whole = model(data)
    room = 4 if model.fits > 200 else 1  # tiny chunks of many fits would take minutes
    monkeypatch.setattr(execution, "CPU_CACHE", 500 * room)
    monkeypatch.setattr(execution, "CPU_MEMORY", 150 if model.runs.closed_form else 1000 * room)
    order = torch.tensor([3, 1, 4, 0, 2])
    agree(whole, model(data[order]), order)


def test_the_same_call_repeats_exactly(case, model, device):
    data = case.kind.build(*ragged(case, device))
    assert model(data).to_frame().equals(model(data, seed=0).to_frame())
    if case.random:
        assert not model(data, seed=1).to_frame().equals(model(data).to_frame())


def test_batch_axes_keep_their_shape(case, point):
    columns = case.kind.columns(6, 30)
    flat = point(case.kind.build(columns))
    grid = point(case.kind.build({name: value.unflatten(0, (2, 3)) for name, value in columns.items()}))
    assert {value.shape for own in grid.terms.values() for value in own.values()} == {(2, 3)}
    agree(grid, flat)


# 2. Allele coding, order and units carry no information.


def test_allele_coding_and_order_change_nothing(case, model):
    columns = case.kind.columns(3, 60)
    generator = torch.Generator().manual_seed(1)
    signs = torch.randn(3, 60, generator=generator).sign()
    flipped = {k: v * per_snp(signs, v) if k.startswith("beta") else v for k, v in columns.items()}
    order = torch.randperm(60, generator=generator)
    before = model(case.kind.build(columns))
    for changed in (flipped, {k: v[:, order] for k, v in columns.items()}):
        after = model(case.kind.build(changed))
        allowed = 0.7 if case.monte_carlo or case.averaged else 1e-6
        assert ((answer(after) - answer(before)).abs() < allowed * error(before)).all()
        close(error(after).log(), error(before).log(), atol=0.9 if case.random else 1e-6)


@pytest.mark.parametrize(("exposure", "outcome"), [(1e3, 1.0), (1.0, 1e-4), (0.37, 2.9e5)])
def test_units_scale_estimates_and_leave_p_values(case, model, exposure, outcome):
    if case.has_units:
        pytest.skip("the method's own tests change the options' units too")
    columns, mask = ragged(case)
    before = model(case.kind.build(columns, mask))
    after = model(case.kind.build(case.kind.rescaled(columns, exposure, outcome), mask))
    if case.monte_carlo or not case.unit_free:
        assert ((after.estimate * exposure / outcome - before.estimate).abs() < 0.8 * before.se).all()
        close(after.se * exposure / outcome, before.se, rtol=0.5)
        return
    if before.shows.answer != "estimate":
        close(answer(after), answer(before), rtol=1e-6)
        return
    for column in ("estimate", "se", "ci_low", "ci_high"):
        close(getattr(after, column) * exposure / outcome, getattr(before, column), rtol=1e-6, atol=1e-8)
    for term, values in before.terms.items():
        for column in (column for column in values if column.endswith("neg_log10_p")):
            close(after.terms[term][column], values[column], rtol=1e-5, atol=1e-6)


# 3. Trouble stays with its pair.


def test_a_broken_pair_gets_a_status_and_touches_no_other(case, model, device):
    columns = {name: value.to(device) for name, value in case.kind.columns(6, 40).items()}
    betas, errors = ([name for name in columns if name.startswith(kind)] for kind in ("beta", "se"))
    columns[betas[-1]][1] = math.nan
    columns[errors[0]][2] = -1.0
    columns[betas[0]][3] = 0.0
    columns[betas[-1]][4] = math.inf
    good = [0, 5]

    def fit(rows):
        leaves = {name: value[rows].clone().requires_grad_() for name, value in columns.items()}
        result = model(case.kind.build(leaves))
        if case.monte_carlo:
            assert not result.estimate.requires_grad
            return result, []
        return result, torch.autograd.grad(answer(result).sum(), list(leaves.values()), materialize_grads=True)

    (result, gradients), (clean, clean_gradients) = fit(slice(None)), fit(good)
    assert answer(clean).isfinite().all()
    assert [mr.Status(code).label for code in result.status[:5].tolist()] == [
        "ok", "too_few_variants", "too_few_variants", "no_exposure_effect", "too_few_variants",
    ]  # fmt: skip
    assert result.n_dropped[[0, 1, 2, 4, 5]].tolist() == [0, 40, 40, 40, 0]
    for column in {result.shows.answer, "se", "ci_low", "pvalue", "neg_log10_p"} & set(
        result.to_frame().dropna(axis=1, how="all")
    ):
        assert getattr(result, column)[1:5].isnan().all()
    agree(result, clean, good)
    for gradient, wanted in zip(gradients, clean_gradients, strict=True):
        close(gradient[good], wanted, rtol=1e-6, atol=1e-9)
        assert (gradient[1:5] == 0).all()


@pytest.mark.parametrize(("pairs", "snps"), [(0, 20), (2, 0)])
def test_nothing_to_fit_still_gives_every_column(case, model, pairs, snps):
    result = model(case.kind.build(case.kind.columns(pairs, snps)))
    assert result.status.tolist() == [mr.Status.TOO_FEW_VARIANTS] * pairs
    assert list(result.to_frame()) == list(model(case.kind.build(case.kind.columns(1, 30))).to_frame())
    assert isinstance(result.summary(), str)


@pytest.mark.parametrize("snps", [1, 2, 3, 4, 7])
def test_few_variants_give_a_number_or_a_reason(case, model, snps):
    result = model(case.kind.build(case.kind.columns(8, snps)))
    ok = result.status == mr.Status.OK
    assert (answer(result)[ok].isfinite() & (error(result)[ok] >= 0)).all()
    assert ((result.pvalue if result.shows.answer == "estimate" else answer(result))[ok] <= 1).all()
    assert (result.status == mr.Status.TOO_FEW_VARIANTS).all() == (snps < model.min_snps(result.data))


def test_wild_values_never_raise(case, model):
    columns = case.kind.columns(6, 25)
    betas, errors = ([name for name in columns if name.startswith(kind)] for kind in ("beta", "se"))
    columns[betas[-1]][0, 0] = 1e30
    columns[errors[-1]][1, 0] = 1e-30
    columns[betas[-1]][2] = 0.0
    columns[betas[0]][3, :10] = 0.0
    for value in columns.values():
        value[4] = value[4, :1].clone()
    result = model(case.kind.build(columns))
    assert answer(result)[result.status == mr.Status.OK].isfinite().all()
    agree(result, model(case.kind.build({name: value[5] for name, value in columns.items()})), 5)


def test_a_wrong_call_raises(model, case):
    with pytest.raises(TypeError, match="needs"):
        model(torch.ones(4, 10))
    data = case.kind.build(case.kind.columns(1, 20))
    with pytest.raises(TypeError, match="constructor"):
        model(data, n_boot=3)
    with pytest.raises(ValueError, match="seed"):
        model(data, seed=0.5)


# 4. Estimates are differentiable.


def test_gradcheck(case, point):
    columns = case.kind.columns(2, 24, seed=4)

    def estimate(*values):
        return answer(point(case.kind.build(dict(zip(columns, values, strict=True)))))

    leaves = [value.requires_grad_() for value in columns.values()]
    assert torch.autograd.gradcheck(estimate, leaves, eps=1e-7, atol=1e-5, rtol=1e-4, fast_mode=True)


def test_every_output_has_the_right_gradient_or_none(case, model, point):
    columns = case.kind.columns(2, 14, seed=4)
    directions = [
        value * torch.randn(value.shape, generator=torch.Generator().manual_seed(1)) for value in columns.values()
    ]
    for method in (point, *[model] * (not case.monte_carlo)):

        def outputs(step, method=method):
            moved = {name: value + step * way for (name, value), way in zip(columns.items(), directions, strict=True)}
            result = method(case.kind.build(moved))
            found = {(term, name): value for term, own in result.terms.items() for name, value in own.items()}
            return found | result.details | (result.per_variant.values if result.per_variant else {})

        step = torch.zeros((), dtype=torch.float64, requires_grad=True)
        above, below = outputs(1e-6), outputs(-1e-6)
        for name, value in outputs(step).items():
            if value.requires_grad and (known := value.isfinite()).any():
                (slope,) = torch.autograd.grad(value[known].sum(), step, retain_graph=True, materialize_grads=True)
                wanted, size = (above[name] - below[name])[known].sum() / 2e-6, value.detach()[known].abs().sum()
                assert abs(slope - wanted) <= 2e-3 * abs(wanted) + 1e-4 * size + 1e-12, (name, slope, wanted)


def test_fits_work_without_autograd(case, point):
    wanted = point(case.kind.build(case.kind.columns(2, 30)))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            agree(point(case.kind.build(case.kind.columns(2, 30))), wanted)


# 5. Work follows its inputs, and leaves torch as it was.


def test_nothing_is_made_on_the_default_device(case, model):
    """A tensor made without naming a device lands on meta here, and so fails as it would beside a GPU."""
    columns, mask = ragged(case)
    leaves = {name: value.requires_grad_() for name, value in columns.items()}
    wanted = model(case.kind.build(leaves, mask))
    with torch.device("meta"), Watch() as watch:
        result = model(case.kind.build(leaves, mask))
        if answer(result).requires_grad:
            answer(result).sum().backward()
        table = result.to_frame()
    assert watch.devices == {"cpu"}
    pd.testing.assert_frame_equal(table, wanted.to_frame(), rtol=1e-10, atol=0)


def test_cuda_agrees_with_the_cpu(case, model, cuda):
    data = case.kind.build(*ragged(case))
    wanted = model(data)
    for result, home in ((model(data.to(cuda)), "cuda"), (model(data, device=cuda), "cpu")):
        assert {value.device.type for columns in result.terms.values() for value in columns.values()} == {home}
        agree(result, wanted, rtol=1e-6)


def test_float32_agrees_to_a_thousandth_of_a_standard_error(case, model, device):
    data = case.kind.build(*ragged(case, device))
    wide, narrow = model(data), model(data.to(torch.float32))
    assert answer(narrow).dtype == error(narrow).dtype == torch.float32
    assert ((answer(narrow) - answer(wide)).abs() < (0.57 if case.monte_carlo else 1e-3) * error(wide)).all()
    close(error(narrow), error(wide), rtol=0.5 if case.monte_carlo else 1e-3)


def test_global_state_is_neither_read_nor_changed(case, model):
    data = case.kind.build(*ragged(case))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        state, threads = torch.get_rng_state(), torch.get_num_threads()
        first = model(data).to_frame()
        assert torch.equal(torch.get_rng_state(), state)
        assert (torch.get_default_dtype(), torch.get_num_threads()) == (torch.float32, threads)
        torch.manual_seed(2)
        torch.set_default_dtype(torch.float64)
        try:
            assert model(data).to_frame().equals(first)
        finally:
            torch.set_default_dtype(torch.float32)


def test_models_and_results_pickle(case, model):
    data = case.kind.build(*ragged(case))
    result = model(data)
    assert pickle.loads(pickle.dumps(model))(pickle.loads(pickle.dumps(data))).to_frame().equals(result.to_frame())
    assert pickle.loads(pickle.dumps(result)).summary() == result.summary()


# 6. P-values keep their precision.


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_neg_log10_p_is_finite_where_p_underflows(case, point, dtype):
    if point.shows.answer != "estimate":
        pytest.skip("the method has no p-value")
    result = point(case.kind.build(case.kind.overwhelming(2000)).to(dtype))
    result = result[case.tail_term] if case.tail_term else result
    assert result.pvalue.item() == 0
    assert 324 < result.neg_log10_p.item() < math.inf
    assert "e-" in result.summary()


# 7. Memory is bounded, and long work shows its progress.


class Watch(TorchDispatchMode):
    """Records the devices and the largest size of the tensors that operations make."""

    def __init__(self):
        super().__init__()
        self.largest, self.devices = 0, set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        output = operation(*args, **(kwargs or {}))
        for tensor in (leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor)):
            self.devices.add(tensor.device.type)
            if not operation.is_view and tensor.dtype != torch.uint8:
                self.largest = max(self.largest, tensor.numel())
        return output


def test_no_tensor_grows_with_pairs_times_variants(case, point, monkeypatch):
    monkeypatch.setattr(execution, "CPU_CACHE", 2000)
    snps = 100 if case.method in ("cml", "cause") else 400  # their work grows faster
    columns = case.kind.columns(1, snps)
    # Room for two pairs at a time.
    breadth = 1 if point.runs.closed_form else 2 * point.breadth(case.kind.build(columns))
    monkeypatch.setattr(execution, "CPU_MEMORY", 2 * snps * breadth)

    def largest(pairs):
        data = case.kind.build({name: value.expand(pairs, *value.shape[1:]) for name, value in columns.items()})
        with torch.no_grad(), Watch() as watch:
            point(data, brief=True)
        return watch.largest

    assert largest(6) == largest(2)


def test_no_tensor_grows_with_replicates_times_variants(case, monkeypatch):
    many = {option: 400 for option in ("n_boot", "n_perm") if option in case.options}
    if not many or case.method == "cml":
        pytest.skip("the method has no replicates, or so many fits in each that tiny chunks would take minutes")
    monkeypatch.setattr(execution, "CPU_MEMORY", 20_000)
    monkeypatch.setattr(execution, "CPU_CACHE", 5_000)
    with Watch() as watch:
        mr.METHODS[case.method](**case.options | many)(case.kind.build(case.kind.columns(1, 500)))
    assert watch.largest <= 4 * 20_000


@pytest.mark.parametrize("terminal", [True, False])
def test_a_bar_shows_on_a_terminal_only(case, model, monkeypatch, terminal):
    monkeypatch.setattr(execution, "CPU_CACHE", 100 if model.runs.closed_form else execution.CPU_CACHE)
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(execution, "QUIET_SECONDS", 0)
    model(case.kind.build(*ragged(case)))
    assert (case.method in stream.getvalue()) == terminal
