"""Methods and likelihoods inside a larger module."""

import copy
import io
import math
import pickle

import numpy as np
import pytest
import torch
from contract_cases import CASES, answer, error
from helpers import close, effects, random_effects
from torch import nn
from torch.utils.data import DataLoader

import torchmr as mr

POINTS = {name: case for name, case in CASES.items() if not case.monte_carlo and not case.averaged}
UNWEIGHTED = ("simple_mode", "smr")  # whose estimates by definition take no weights
CLOSED = ["ivw", "egger", "divw"]
LIKELIHOODS = ["ivw", "pcmr", "lova", "int2mr-laplace", "flowmr-laplace"]


def point(name):
    case = POINTS[name]
    return case.kind, mr.METHODS[case.method](**(case.options | case.point))


class Network(nn.Module):
    def __init__(self, method):
        super().__init__()
        self.score, self.method = nn.Linear(3, 1), method
        nn.init.constant_(self.score.weight, 0.1)
        nn.init.constant_(self.score.bias, 0.2)

    def forward(self, data, annotations):
        return answer(self.method(data, weights=self.score(annotations)[..., 0].exp()))


def annotations(*shape):
    return torch.randn(*shape, 3, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("name", POINTS)
def test_a_network_survives_saving_moving_and_autocast(name, device):
    kind, method = point(name)
    data, features = kind.build(kind.columns(3, 30)).to(device, torch.float32), annotations(3, 30).to(device)
    network, stored = Network(method).to(device), io.BytesIO()
    wanted = network(data, features)
    assert (wanted.dtype, wanted.device.type) == (torch.float32, device.type)
    torch.save(network.state_dict(), stored)
    fresh = Network(point(name)[1]).to(device)
    fresh.load_state_dict(torch.load(io.BytesIO(stored.getvalue()), weights_only=True))
    for other in (fresh, pickle.loads(pickle.dumps(network)), copy.deepcopy(network)):
        close(other(data, features), wanted)
    close(copy.deepcopy(network).double()(data, features.double()), wanted, rtol=1e-3)
    plain = method(data)
    with torch.autocast(device.type, torch.bfloat16):
        cast, estimate = method(data), network(data, features)
    close(answer(cast), answer(plain))
    close(error(cast), error(plain))
    if name in UNWEIGHTED:
        return
    estimate.sum().backward()
    assert network.score.weight.grad.isfinite().all()


def degenerate(columns):
    """A good pair, then: nothing, one variant, no exposure effect, no outcome effect, copies, and wild errors."""
    columns = {name: value[:1].repeat(7, *[1] * (value.ndim - 1)) for name, value in columns.items()}
    for name, value in columns.items():
        value[1], value[2, 1:], value[5] = math.nan, math.nan, value[5, :1].clone()
        if name.startswith("beta"):
            value[3] *= 0 if name != "beta_outcome" else 1
            value[4] *= 0 if name != "beta_exposure" else 1
        else:
            value[6, :3], value[6, 3] = 0, math.inf
    return columns


@pytest.mark.parametrize("name", POINTS)
def test_degenerate_pairs_put_no_nan_into_a_shared_parameter(name):
    kind, method = point(name)
    scale, network = nn.Parameter(torch.ones((), dtype=torch.float64)), Network(method)
    columns = degenerate(kind.columns(1, 30))
    scaled = {
        key: torch.where(value.isfinite(), value.nan_to_num(0, 0, 0) * scale, value) for key, value in columns.items()
    }
    data = kind.build(scaled)
    # Even a loss that leaves the missing estimates in.
    network(data, annotations(7, 30)).square().sum().backward()
    assert scale.grad.isfinite()
    assert name in UNWEIGHTED or 0 < network.score.weight.grad.abs().sum() < math.inf


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_degenerate_pairs_leave_a_likelihood_finite(name):
    kind, method = point(name)
    data, score = kind.build(degenerate(kind.columns(1, 30))), Network(method).score
    likelihood = method.likelihood(data)
    loss = -likelihood(data, weights=score(annotations(7, 30))[..., 0].exp()).sum()
    loss.backward()
    assert loss.isfinite()
    assert all(each.grad.isfinite().all() for each in (*score.parameters(), *likelihood.parameters()))


def test_weights_are_those_of_weighted_least_squares():
    import statsmodels.api as sm

    x, sx, y, sy = random_effects(20)
    weights = torch.linspace(0, 2, 20, dtype=torch.float64)
    result = mr.IVW()(mr.Pairs(x, sx, y, sy), weights=weights)
    wanted = sm.WLS(y[1:].numpy(), x[1:].numpy(), (weights / sy**2)[1:].numpy()).fit()
    close([result.estimate, result.se, result.n_snps], [wanted.params[0], wanted.bse[0], 19])
    for wrong, message in (
        (-weights, "negative"),
        (1 / weights, "infinite"),
        (weights[:5], "does not fit"),
        (weights[:, None], "does not fit"),
    ):
        with pytest.raises(ValueError, match=message):
            mr.IVW()(mr.Pairs(x, sx, y, sy), weights=wrong)


@pytest.mark.parametrize("name", [name for name in POINTS if name not in UNWEIGHTED])
def test_gradcheck_in_the_weights(name):
    kind, method = point(name)
    data, weights = kind.build(kind.columns(1, 16, seed=1)), torch.linspace(0.7, 1.4, 16, dtype=torch.float64)
    assert torch.autograd.gradcheck(
        lambda w: answer(method(data, weights=w)), weights.requires_grad_(), eps=1e-4, atol=1e-4, fast_mode=True
    )


def test_lovas_latent_form_refuses_weights():
    with pytest.raises(ValueError, match="has no weights"):
        mr.LOVA("latent")(mr.simulate.lova().data, weights=torch.ones(100))


def test_influence_on_ivw_is_leave_one_out_but_for_leverage(scz):
    weight = (scz.beta_exposure / scz.se_outcome).square()
    without = torch.tensor(mr.diagnostics.leave_one_out(scz).estimate.to_numpy())
    close(mr.influence("ivw", scz) / (1 - weight / weight.sum()), mr.IVW()(scz).estimate - without, rtol=1e-7)


@pytest.mark.parametrize("name", [name for name in POINTS if mr.METHODS[POINTS[name].method].runs.reweighted_by])
def test_influence_follows_refits_without_each_variant(name):
    kind, method = point(name)
    columns = kind.columns(1, 200, seed=2)
    found = mr.influence(method, kind.build(columns))[0]
    moved = (
        method(kind.build(columns)).estimate - method(kind.build(columns, ~torch.eye(200, dtype=torch.bool))).estimate
    )
    assert np.corrcoef(found, moved)[0, 1] > 0.99
    assert abs(found @ moved / (found @ found) - 1) < 0.1


def test_influence_is_missing_for_unused_variants_and_refuses_what_it_cannot_do():
    x, sx, y, sy = random_effects(2, 8)
    y[0, 3], x[1] = math.nan, 0
    with torch.inference_mode():
        assert mr.influence("raps", mr.Pairs(x, sx, y, sy)).isnan().sum(1).tolist() == [1, 8]
    with pytest.raises(ValueError, match="no influence for lova"):
        mr.influence("lova", mr.Pairs(x, sx, y, sy))
    with pytest.raises(ValueError, match="with ld"):
        mr.influence("ivw", mr.Pairs(x, sx, y, sy, ld=torch.eye(8)))


@pytest.mark.parametrize("name", ["egger", "int2mr-laplace", "mv_ivw"])
def test_a_data_loader_pads_ragged_problems(name):
    kind, method = point(name)
    sizes, columns = [12, 30, 7, 21], kind.columns(4, 30)
    items = [
        {"data": kind.build({key: value[i, :n] for key, value in columns.items()}), "more": (annotations(n), i)}
        for i, n in enumerate(sizes)
    ]
    network = Network(method)
    for batch in DataLoader(items, batch_size=3, collate_fn=mr.collate):
        features, places = batch["more"]
        alone = [network(items[i]["data"], items[i]["more"][0]) for i in places]
        close(network(batch["data"], features), torch.stack(alone), rtol=1e-6)


def test_collate_keeps_names_and_ld_and_a_batch_is_a_data_set():
    items = [
        mr.Pairs(*random_effects(n), ld=0.3 + 0.7 * torch.eye(n), n_outcome=n, exposure=f"x{n}", snp=list("abcde"[:n]))
        for n in (5, 3)
    ]
    joined = mr.collate(items)
    close(mr.IVW()(joined).se, torch.stack([mr.IVW()(item).se for item in items]))
    assert joined.to_frame().iloc[-1][["exposure", "snp", "n_outcome"]].tolist() == ["x3", "c", 3]
    with pytest.raises(ValueError, match="same studies and inputs"):
        mr.collate([items[0], mr.Pairs(*random_effects(3))])
    pairs = mr.Pairs.from_frame(mr.simulate.pcmr(5).data.to_frame())
    parts = [mr.IVW()(batch).estimate for batch in DataLoader(pairs, batch_size=2, collate_fn=mr.collate)]
    close(torch.cat(parts), mr.IVW()(pairs).estimate)


def closed_form(name):
    method = mr.METHODS[name]()

    def function(weights, *columns):
        result = method(mr.Pairs(*columns), weights=weights)
        return result.estimate, result.se, result.neg_log10_p

    return function, [torch.linspace(0.5, 2, 48, dtype=torch.float64).view(4, 12), *random_effects(4, 12)]


@pytest.mark.parametrize("name", CLOSED)
def test_closed_forms_under_torch_func(name):
    function, inputs = closed_form(name)
    close(torch.stack(torch.func.vmap(function)(*inputs)), torch.stack(function(*inputs)))
    each = torch.func.vmap(torch.func.grad(lambda *row: function(*row)[0], (0, 3)))(*inputs)
    forward = torch.func.jacfwd(lambda y: function(*inputs[:3], y, inputs[4])[0])(inputs[3]).sum(0)
    wanted = torch.autograd.grad(function(*(v.requires_grad_() for v in inputs))[0].sum(), [inputs[0], inputs[3]])
    close(torch.stack([*each, forward]), torch.stack([*wanted, wanted[1]]))


@pytest.mark.parametrize("name", CLOSED)
def test_closed_forms_compile_into_one_graph(name, device):
    function, inputs = closed_form(name)
    inputs = [value.to(device).requires_grad_() for value in inputs]
    torch.compiler.reset()
    found, wanted = torch.compile(function, fullgraph=True, backend="aot_eager")(*inputs), function(*inputs)
    close(torch.stack(found), torch.stack(wanted))
    close(*(torch.autograd.grad(each[0].sum(), inputs[0])[0] for each in (found, wanted)))


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_likelihoods_under_torch_func_and_compile(name, device):
    kind, method = point(name)
    data = kind.build(kind.columns(3, 20)).to(device)
    likelihood, weights = method.likelihood(data), torch.linspace(0.5, 2, 20, dtype=torch.float64, device=device)
    parameters = dict(likelihood.named_parameters())
    wanted = torch.autograd.grad(likelihood(data, weights).sum(), list(parameters.values()))

    def total(values):
        return torch.func.functional_call(likelihood, values, (data, weights)).sum()

    starts = {key: torch.stack([value, value + 0.1]).detach() for key, value in parameters.items()}
    mapped = torch.func.vmap(torch.func.grad(total))(starts)
    torch.compiler.reset()
    compiled = torch.compile(likelihood, fullgraph=True, backend="aot_eager")(data, weights).sum()
    for key, own, other in zip(
        parameters, wanted, torch.autograd.grad(compiled, list(parameters.values())), strict=True
    ):
        close(mapped[key][0], own, rtol=1e-7)
        close(other, own, rtol=1e-7)


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_a_likelihood_is_saved_and_converted_whole(name, device):
    kind, method = point(name)
    data, other = (kind.build(kind.columns(3, 20, seed)) for seed in (0, 1))
    likelihood, fresh = method.likelihood(data), method.likelihood(other)
    fresh.load_state_dict(likelihood.state_dict())
    close(fresh(data), likelihood(data))
    moved = pickle.loads(pickle.dumps(likelihood)).to(device, torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        close(moved(data.to(device, torch.float32)), likelihood(data), rtol=1e-4)


def test_an_iterative_method_runs_inside_a_compiled_network():
    pairs, features, network = mr.Pairs(*random_effects(3, 30)), annotations(3, 30), Network(mr.RAPS())
    torch.compiler.reset()
    close(torch.compile(network, backend="aot_eager")(pairs, features), network(pairs, features), rtol=1e-6)
    assert all(each.grad is None for each in effects(pairs))


@pytest.mark.parametrize("name", POINTS)
def test_a_second_derivative_is_right_or_refused(name):
    kind, method = point(name)
    data = kind.build(kind.columns(1, 30))

    def estimate(weight):
        return (
            answer(method(data, weights=torch.cat([weight.expand(10), torch.ones(20)]))).sum() + 0 * weight.sum() ** 2
        )

    one, slope = torch.ones(1, dtype=torch.float64), lambda at: torch.autograd.functional.jacobian(estimate, at)
    try:
        found = torch.autograd.functional.hessian(estimate, one)
    except RuntimeError as refusal:
        found = str(refusal)
    if isinstance(found, str):
        assert "first derivatives only" in found
    else:
        close(found, (slope(one + 1e-5) - slope(one - 1e-5)) / 2e-5, rtol=1e-4, atol=1e-8)


def test_masks_tables_and_changing_sizes_compile_into_one_graph():
    def estimate(data, weights):
        return (
            mr.IVW()(data, weights=weights).estimate
            if isinstance(data, mr.Pairs)
            else estimate(mr.Pairs(*data), weights)
        )

    torch.compiler.reset()
    ivw = mr.IVW()
    compiled = torch.compile(
        lambda data, weights: ivw(mr.Pairs(*data) if isinstance(data, list) else data, weights=weights).estimate,
        fullgraph=True,
        backend="aot_eager",
    )
    ragged = [[*random_effects(pairs, n), torch.arange(n) > 1] for pairs, n in ((2, 9), (3, 14), (4, 11))]
    for data in [*ragged, mr.Pairs.from_frame(mr.Pairs(*ragged[1]).to_frame())]:
        weights = torch.linspace(1, 2, data[0].shape[1] if isinstance(data, list) else 12)
        close(compiled(data, weights), estimate(data, weights))
    with pytest.raises(RuntimeError, match="cannot transform"):
        torch.func.grad(lambda w: mr.RAPS()(mr.Pairs(*ragged[0]), weights=w).estimate.sum())(torch.ones(9))
