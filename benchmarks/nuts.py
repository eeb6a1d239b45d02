"""The peers' runs. Each is one chain that starts at the mode, and is credited with both cores."""

from typing import Any

import numpy as np
import torch

import torchmr as mr
from benchmarks.harness import once
from torchmr.inference.diagnostics import mixing
from torchmr.methods.flowmr.network import Network

CORES = 2


def _rate(data: Any, draws: dict[str, Any], wall: float) -> float:
    draws = {name: torch.as_tensor(np.array(values)).reshape(len(values), -1) for name, values in draws.items()}
    if isinstance(data, mr.Traits):
        effects = Network(data.stages).quantities(draws["total"])
    else:
        effects = torch.cat([draws["group0"], draws["interaction"], draws["group0"] + draws["interaction"]], 1)
    return CORES * float(mixing(effects.T[:, None].contiguous()).ess.min()) / wall


def _start(result: Any) -> dict[str, torch.Tensor]:
    if result.method == "int2mr":
        sds = torch.tensor([[0.15, 0.01, 0.01, 0.01]], dtype=torch.float64)
        return {"group0": result["group0"].estimate, "interaction": result.estimate, "sd": sds}
    variances = torch.stack([result.prior_spike, result.prior_slab], 2)
    return {"total": result.effects, "variances": variances, "slab_share": result.prior_share}


def pyro_rate(model: Any, data: Any) -> float:
    import pyro
    from pyro.infer import MCMC, NUTS, autoguide

    pyro.set_rng_seed(0)
    kernel = NUTS(model.pyro_model(data), init_strategy=autoguide.init_to_value(values=_start(model(data))))
    chain = MCMC(kernel, 300, 150, disable_progbar=True)
    wall = once(chain.run)[0]
    return _rate(data, chain.get_samples(), wall)


def numpyro_rate(model: Any, data: Any) -> float:
    import jax
    import numpyro
    from numpyro.infer import MCMC, NUTS, init_to_value

    numpyro.enable_x64()
    result = model(data)
    start = {name: jax.numpy.asarray(values[0].numpy()) for name, values in _start(result).items()}
    density = _flowmr(data, result) if isinstance(data, mr.Traits) else _int2mr(data)
    chain = MCMC(
        NUTS(density, init_strategy=init_to_value(values=start)), num_warmup=300, num_samples=700, progress_bar=False
    )

    @jax.jit
    def run(key: Any) -> Any:
        chain.run(key)
        return chain.get_samples()

    compiled = run.lower(jax.random.PRNGKey(0)).compile()
    wall, draws = once(lambda: jax.block_until_ready(compiled(jax.random.PRNGKey(0))))
    return _rate(data, draws, wall)


def _int2mr(data: mr.GroupedPairs) -> Any:
    import jax.numpy as jnp
    import numpyro
    import numpyro.distributions as dist

    x, sx, y, sy, shares = (getattr(data, name)[0].numpy() for name in list(data.COLUMNS)[:5])
    z, noise = np.vstack([x, y.T]), np.vstack([sx, sy.T]) ** 2
    scales = np.sqrt([np.mean(x**2), *np.median(sy**2, axis=0)])
    effect = dist.Normal(0, 100 * np.sqrt(np.mean(y**2) / np.mean(x**2)))

    def density() -> None:
        slopes = numpyro.sample("group0", effect) + shares * numpyro.sample("interaction", effect)
        variances = numpyro.sample("sd", dist.HalfCauchy(scales)) ** 2
        a, total = jnp.append(1.0, slopes)[:, None], noise + variances.at[0].set(0)[:, None]
        gain = 1 + variances[0] * (a**2 / total).sum(0)
        explained = variances[0] * (a * z / total).sum(0) ** 2 / gain
        numpyro.factor("estimates", -(jnp.log(total.prod(0) * gain) + (z**2 / total).sum(0) - explained).sum() / 2)

    return density


def _flowmr(data: mr.Traits, result: Any) -> Any:
    import jax
    import jax.numpy as jnp
    import numpyro
    import numpyro.distributions as dist

    beta, noise, size = data.beta[0].numpy().T, data.se[0].numpy().T ** 2, len(data.names)
    exposures, outcomes = np.array(Network(data.stages).edges).T
    means, shares = _start(result)["variances"][0].numpy(), result.prior_share[0].numpy()

    def density() -> None:
        spread = numpyro.sample("effect_variance", dist.InverseGamma(2.0, 0.5))
        total = numpyro.sample("total", dist.Normal(np.zeros(len(outcomes)), jnp.sqrt(spread)))
        variances = numpyro.sample("variances", dist.InverseGamma(3.0, 2 * means))
        share = numpyro.sample("slab_share", dist.Beta(2.0, 2 / shares - 2))
        inverse = jnp.linalg.inv(jnp.eye(size).at[outcomes, exposures].set(total))
        # The same elimination as torchmr's, in which components share their first steps.
        own, rest = (inverse @ beta)[:, None], jnp.einsum("ak,bk,kj->abj", inverse, inverse, noise)[:, :, None]
        logs = jnp.zeros((1, beta.shape[1]))
        for k in range(size):
            own, rest, logs = (jnp.concatenate([part, part], -2) for part in (own, rest, logs))
            pivot = rest[0, 0] + jnp.repeat(variances[k], 2**k)[:, None]
            weights = jnp.repeat(jnp.log(jnp.array([1 - share[k], share[k]])), 2**k)[:, None]
            logs, factor = logs + weights - (jnp.log(pivot) + own[0] ** 2 / pivot) / 2, rest[0, 1:] / pivot
            own, rest = own[1:] - factor * own[0], rest[1:, 1:] - rest[1:, :1] * factor
        numpyro.factor("estimates", jax.nn.logsumexp(logs, 0).sum())

    return density
