"""PCMR's likelihood as a module to train."""

import torch
from torch import Tensor

from torchmr.data.block import Block
from torchmr.data.pairs import Pairs
from torchmr.engine.likelihood import Likelihood, flat_block
from torchmr.engine.method import Method
from torchmr.methods.pcmr.mixture import Mixture
from torchmr.methods.pcmr.sample import Sample

# Variances are stored as square roots, which reach 0 smoothly but could never leave it.
LEAST_START = 0.01


class PCMRLikelihood(Likelihood):
    """Starts where PCMR's own fit does. Clusters keep their places, and are not sorted by slope."""

    rho: Tensor
    unit_x: Tensor
    unit_y: Tensor
    raw: Tensor  # [..., parameter], in the order of `Mixture`

    def __init__(self, method: Method, pairs: Pairs, mixture: Mixture, rho: Tensor, direct: Tensor) -> None:
        super().__init__(method, pairs)
        self.mixture = mixture
        sample = Sample.of(flat_block(pairs), rho, direct)
        for name in ("rho", "unit_x", "unit_y"):
            self.register_buffer(name, self.shaped(getattr(sample, name).detach()))
        start = mixture.start(sample.start_slopes(mixture.clusters).nan_to_num(0.0), sample.direct_start)
        variances = slice(mixture.clusters, mixture.direct + 1)
        start[variances] = start[variances].clamp(min=LEAST_START).sqrt()
        self.add_parameter("raw", start.T)

    @property
    def slopes(self) -> Tensor:
        """φ, as [..., cluster]."""
        return self.raw[..., : self.mixture.clusters] * (self.unit_y / self.unit_x)[..., None]

    @property
    def slope_variances(self) -> Tensor:
        """τ, as [..., cluster]."""
        if not self.mixture.random:
            return torch.zeros_like(self.slopes)
        roots = self.raw[..., self.mixture.clusters : self.mixture.direct]
        return (roots * (self.unit_y / self.unit_x)[..., None]).square()

    @property
    def direct_variance(self) -> Tensor:
        """σ²."""
        return (self.raw[..., self.mixture.direct] * self.unit_y).square()

    @property
    def intercept(self) -> Tensor:
        if not self.mixture.intercept:
            return torch.zeros_like(self.unit_y)
        return self.raw[..., self.mixture.direct + 1] * self.unit_y

    @property
    def weights(self) -> Tensor:
        """w, as [..., cluster, state]."""
        clusters = self.mixture.clusters
        if not self.mixture.weighted:
            return self.raw.new_full((*self.batch_shape, clusters, 2), 0.5 / clusters)
        odds = self.raw[..., -1:]
        shares = self.raw[..., self.mixture.weights : -1].softmax(-1)
        return shares[..., None] * torch.cat([-odds, odds], -1).sigmoid()[..., None, :]

    def log_likelihood(self, block: Block) -> Tensor:
        mixture, raw = self.mixture, self.flat(self.raw).T
        rho, unit_x, unit_y = (self.flat(values) for values in (self.rho, self.unit_x, self.unit_y))
        sample = Sample.of(block, rho, torch.zeros_like(rho), (unit_x, unit_y))
        parts = [raw[: mixture.clusters], raw[mixture.clusters : mixture.direct + 1].square()]
        parts.append(raw[mixture.direct + 1 :])
        return mixture.value(torch.cat(parts), *sample.columns()) - sample.n * unit_y.log()
