"""FLOW-MR for other optimisers and samplers: a module to train, and an ordinary Pyro model."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from torchmr.data.block import Block
from torchmr.data.traits import Traits
from torchmr.engine.bayes.posterior import over_particles
from torchmr.engine.likelihood import Likelihood
from torchmr.engine.method import Method
from torchmr.engine.terms import Columns
from torchmr.methods.flowmr.network import Network
from torchmr.methods.flowmr.posterior import Estimates, log_likelihood, passing
from torchmr.methods.flowmr.priors import WIDE_SD, WIDER_EFFECTS, Priors


def in_input_units(network: Network, estimates: Estimates, total: Tensor, variances: Tensor, odds: Tensor) -> Tensor:
    matrix, used, units, z = estimates
    total, variances = total / estimates.edge_units(network), variances / units[..., None].square()
    hyper = torch.cat([variances.log(), odds[..., None]], -1)
    passed = passing(network, total, hyper, estimates.typical_noise(), z).log_chance() + units.log().sum(1)
    return ((log_likelihood(network, total, variances, odds, matrix) - passed[:, None]) * used).sum(1)


class FlowLikelihood(Likelihood):
    """The marginal likelihood, without the priors. Matrices of effects are [..., outcome, exposure]."""

    units: Tensor
    edge_units: Tensor
    noise_corr: Tensor | None
    raw_total: Tensor
    log_variances: Tensor
    odds: Tensor

    def __init__(self, method: Method, data: Traits, block: Block, noise_corr: Tensor | None, priors: Priors) -> None:
        super().__init__(method, data)
        self.network, estimates = Network(data.stages), Estimates.of(block, noise_corr)
        self.register_buffer("units", self.shaped(estimates.units))
        self.register_buffer("edge_units", self.shaped(estimates.edge_units(self.network)))
        self.register_buffer("noise_corr", None if noise_corr is None else noise_corr.detach())
        variances = torch.stack([priors.spike, priors.slab], 2) / estimates.units[..., None].square()
        self.add_parameter("raw_total", estimates.rough_totals(self.network))
        self.add_parameter("log_variances", variances.log().nan_to_num(0.0))
        self.add_parameter("odds", priors.share.logit().nan_to_num(0.0))

    @property
    def total(self) -> Tensor:
        return self.network.matrix(self.raw_total * self.edge_units)

    @property
    def direct(self) -> Tensor:
        return self.network.matrix(self.network.direct(self.raw_total * self.edge_units))

    @property
    def variances(self) -> Tensor:
        """[..., trait, 2]: the spike's and the slab's."""
        return self.log_variances.exp() * self.units[..., None].square()

    @property
    def slab_share(self) -> Tensor:
        return self.odds.sigmoid()

    def log_likelihood(self, block: Block) -> Tensor:
        noise_corr = block.columns.get("noise_corr", None if self.noise_corr is None else self.noise_corr.double())
        parameters = map(self.flat, (self.raw_total * self.edge_units, self.variances, self.odds))
        return in_input_units(self.network, Estimates.of(block, noise_corr), *parameters)


def pyro_model(network: Network, estimates: Estimates, priors: Priors, wide: bool) -> Callable[[], Columns]:
    import pyro
    import pyro.distributions as dist

    means = torch.stack([priors.spike, priors.slab], 2)
    units = network.ratios(priors.unit) * (WIDER_EFFECTS if wide else 1)
    spread_prior = (
        dist.LogNormal(means.log(), WIDE_SD) if wide else dist.InverseGamma(torch.full_like(means, 3), 2 * means)
    )
    likelihood = functools.partial(in_input_units, network, estimates)
    ones = torch.ones_like(units)

    def model() -> Columns:
        with pyro.plate("pair", len(means), device=str(means.device)):
            spread = pyro.sample("effect_variance", dist.InverseGamma(2 * ones[:, 0], ones[:, 0] / 2))
            total = pyro.sample("total", dist.Normal(0 * ones, spread.sqrt()[..., None] * units).to_event(1))
            variances = pyro.sample("variances", spread_prior.to_event(2))
            slab = dist.Beta(torch.full_like(priors.share, 2), 2 / priors.share - 2)
            share = pyro.sample("slab_share", slab.to_event(1))
            pyro.factor("estimates", over_particles(likelihood, (total, 2), (variances, 3), (share.logit(), 2)))
        return {"total": total, "direct": network.direct(total), "variances": variances, "slab_share": share}

    return model
