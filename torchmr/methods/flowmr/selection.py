"""Allow for variants having been chosen for their effects on the exposures.

Among variants with a large adult effect, the adult's own part and the part inherited from childhood tend to share a
sign, which passes for a larger effect of the child. So the likelihood is that of variants whose strongest exposure
z-score passes a threshold. The rule that chose them is unknown, but matters little among the stronger ones.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

WEAKEST_SHARE = 0.3
LEAST_Z, STRAYS = 2.0, 0.1  # if more than this share are below that z, the variants were not chosen for strength
MOST_Z = 5.45  # genome-wide significance, which no usual rule exceeds
NO_THRESHOLD = 1e-12


def threshold(beta: Tensor, se: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Each pair's threshold, and the variants that reach it. The estimates are [pair, exposure, snp]."""
    strongest = (beta / se).abs().amax(1).masked_fill(~mask, math.inf)
    n = mask.sum(1, keepdim=True).double()
    z = strongest.sort(1).values.gather(1, (n * WEAKEST_SHARE).long()).clamp(max=MOST_Z)
    chosen = (strongest < LEAST_Z).sum(1, keepdim=True) <= STRAYS * n
    return torch.where(chosen, z, NO_THRESHOLD)[:, 0], mask & ((strongest >= z) | ~chosen)


@dataclass(frozen=True)
class Passing:
    """The chance that a variant passes the threshold, with the exposures' z-scores independent given the slabs.

    It sums over a variant in no slab, in each single one, and in several, which is taken as in all.
    """

    mixing: Tensor  # I + total effects, [pair, trait, trait]
    hyper: Tensor  # log spike, log slab and logit p, [pair, trait, 3]
    noise: Tensor  # a typical error variance, [pair, exposure]
    z: Tensor  # [pair]

    def _parts(self) -> tuple[Tensor, ...]:
        exposures = self.noise.shape[1]
        hyper, mixing = self.hyper[:, None, :exposures], self.mixing[:, :exposures, :exposures]
        single = torch.eye(exposures, dtype=hyper.dtype, device=hyper.device)
        slabs = pad(pad(single, (0, 0, 1, 0)), (0, 0, 0, 1), value=1.0)
        variances = torch.lerp(hyper[..., 0], hyper[..., 1], slabs).exp()
        weights = logsigmoid((2 * slabs[:-1] - 1) * hyper[..., 2]).sum(2).exp()
        weights = torch.cat([weights, 1 - weights.sum(1, keepdim=True)], 1)
        loads = mixing.square() / self.noise[..., None]
        spread = 1 + (variances[:, :, None] * loads[:, None]).sum(3)
        reach = self.z[:, None, None] * (2 * spread).rsqrt()
        missed = reach.erf().prod(2)
        return (weights * (1 - missed)).sum(1), slabs, variances, weights, loads, spread, reach, missed

    def log_chance(self) -> Tensor:
        return self._parts()[0].log()

    def gradient(self) -> tuple[Tensor, Tensor, Tensor]:
        """The log chance, and its gradients in `mixing` and `hyper`."""
        chance, slabs, variances, weights, loads, spread, reach, missed = self._parts()
        exposures, weights = self.noise.shape[1], weights / chance[:, None]
        rate = reach * (-reach.square()).exp() / (math.sqrt(math.pi) * reach.erf() * spread)
        by_load = ((weights * missed)[..., None] * rate)[..., None] * variances[:, :, None]
        by_mixing = 2 * by_load.sum(1) * self.mixing[:, :exposures, :exposures] / self.noise[..., None]
        by_log = (by_load * loads[:, None]).sum(2)
        shares = self.hyper[:, None, :exposures, 2].sigmoid()
        by_odds = (weights * (missed[:, -1:] - missed))[..., None] * (slabs - shares)
        by_hyper = torch.stack([by_log * (1 - slabs), by_log * slabs, by_odds], 3).sum(1)
        return chance.log(), pad(by_mixing, (0, 1, 0, 1)), pad(by_hyper, (0, 0, 0, 1))
