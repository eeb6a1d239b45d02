"""int2MR for other optimisers and samplers: a module to train, and an ordinary Pyro model."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchmr.data.batch import Batch
from torchmr.data.block import Block
from torchmr.engine.bayes.posterior import over_particles
from torchmr.engine.likelihood import Likelihood
from torchmr.engine.method import Method
from torchmr.engine.terms import Columns
from torchmr.methods.int2mr.marginal import marginal
from torchmr.methods.int2mr.posterior import Prior, moments, standardised, units_of
from torchmr.methods.int2mr.selection import Chosen

LEAST_START = 0.01


def log_likelihood(block: Block, noise_corr: Tensor | None) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """The marginal log-likelihood as a function of β, β_int and the variances, all in the input's units."""
    units = units_of(block)
    form, columns = marginal(*standardised(block, units), block["mask"], noise_corr, block.columns.get("ld"))
    offset = block["n_snps"] * units.log().sum(1)

    def evaluate(group0: Tensor, interaction: Tensor, variances: Tensor) -> Tensor:
        slopes = (group0[:, None] + block["proportion"] * interaction[:, None]) * units[:, :1] / units[:, 1:]
        return form.value(slopes, variances / units.square(), *columns) - offset

    return evaluate


class Int2Likelihood(Likelihood):
    """The marginal likelihood, without the priors."""

    units: Tensor
    noise_corr: Tensor | None
    raw_effects: Tensor
    raw_sds: Tensor

    def __init__(self, method: Method, data: Batch, block: Block, noise_corr: Tensor | None) -> None:
        super().__init__(method, data)
        units = units_of(block)
        effects, variances = moments(*standardised(block, units), block["mask"], block["proportion"])
        self.register_buffer("units", self.shaped(units))
        self.register_buffer("noise_corr", None if noise_corr is None else noise_corr.detach())
        self.add_parameter("raw_effects", effects.nan_to_num(0.0))
        self.add_parameter("raw_sds", variances.nan_to_num(1.0).clamp(min=LEAST_START).sqrt())

    @property
    def group0(self) -> Tensor:
        return self.raw_effects[..., 0] * self.units[..., 1] / self.units[..., 0]

    @property
    def interaction(self) -> Tensor:
        return self.raw_effects[..., 1] * self.units[..., 1] / self.units[..., 0]

    @property
    def exposure_sd(self) -> Tensor:
        return (self.raw_sds * self.units)[..., 0].abs()

    @property
    def direct_sd(self) -> Tensor:
        return (self.raw_sds * self.units)[..., 1:].abs()

    def log_likelihood(self, block: Block) -> Tensor:
        noise_corr = block.columns.get("noise_corr", None if self.noise_corr is None else self.noise_corr.double())
        parameters = (self.group0, self.interaction, (self.raw_sds * self.units).square())
        return log_likelihood(block, noise_corr)(*map(self.flat, parameters))


def pyro_model(block: Block, noise_corr: Tensor | None, prior: Prior, chosen: Chosen | None) -> Callable[[], Columns]:
    import pyro
    import pyro.distributions as dist

    likelihood, zero = log_likelihood(block, noise_corr), torch.zeros_like(prior.precision)
    # A flat prior is written as a normal one whose density is masked out, which gives samplers a start.
    flat = prior.precision == 0
    effect = dist.Normal(zero, prior.precision.masked_fill(flat, 1.0).rsqrt()).mask(~flat)

    def model() -> Columns:
        with pyro.plate("pair", len(zero), device=str(zero.device)):
            sites = {name: pyro.sample(name, effect) for name in ("group0", "interaction")}
            if prior.shape is None:
                sds = pyro.sample("sd", dist.HalfCauchy(prior.scales).to_event(1))
            else:
                shape = torch.full_like(prior.scales, prior.shape)
                sds = pyro.sample("variance", dist.InverseGamma(shape, prior.scales).to_event(1)).sqrt()
            pyro.factor(
                "estimates",
                over_particles(likelihood, (sites["group0"], 1), (sites["interaction"], 1), (sds.square(), 2)),
            )
            if chosen is not None:
                pyro.factor("selection", over_particles(chosen.value, (sds[..., 0].square(), 1)))
        return sites | {"exposure_sd": sds[..., 0], "direct_sd": sds[..., 1:]}

    return model
