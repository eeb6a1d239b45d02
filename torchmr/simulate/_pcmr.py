"""The design for PCMR: a share of the variants act through a confounder."""

import math

import torch
from torch import Tensor

from torchmr.data.options import between, whole_number
from torchmr.data.pairs import Pairs
from torchmr.inference.draws import Draws
from torchmr.simulate.base import GENOME_WIDE_Z, Simulation, generate

NULL_Z = 0.6744897501960817  # p = 0.5


def pcmr(
    n: int = 1,
    *,
    effect: float = 0.1,
    pleiotropic_share: float = 0.3,
    pleiotropic_effect: float = 0.365,
    direct_share: float = 0.03,
    variants: int = 1000,
    heritability: float = 0.25,
    sample_size: int = 40_000,
    background: int = 0,
    seed: int = 0,
    device: str | torch.device = "cpu",
) -> Simulation[Pairs]:
    """Simulate `n` pairs of GWAS and keep the variants with an exposure p below 5e-8 (about 100).

    Each of the `variants` has an exposure effect β ~ N(0, heritability/variants) and an outcome effect
    (effect + pleiotropic_effect·[pleiotropic])·β + θ. On `direct_share` of them θ has the distribution of β,
    and on the rest it is 0. Both studies have the standard error 1/√sample_size.

    `background` is how many variants without an exposure effect to add, before the filter of p > 0.5 halves
    them. The truth holds `effect` [pair], and `pleiotropic` and `direct` [pair, snp].
    """
    between("effect", effect, -math.inf, math.inf)
    between("pleiotropic_effect", pleiotropic_effect, -math.inf, math.inf)
    between("pleiotropic_share", pleiotropic_share, 0, 1, ends=True)
    between("direct_share", direct_share, 0, 1, ends=True)
    spread = math.sqrt(between("heritability", heritability, 0, 1) / whole_number("variants", variants, 1, 10**7))
    se = between("sample_size", sample_size, 1, math.inf) ** -0.5

    def study(draws: Draws, width: int, exposure_spread: float) -> dict[str, Tensor]:
        beta = exposure_spread * draws.fork("beta").normal(width)
        pleiotropic = draws.fork("pleiotropic").uniform(width) < pleiotropic_share
        direct = draws.fork("direct").uniform(width) < direct_share
        theta = spread * draws.fork("theta").normal(width) * direct
        x = beta + se * draws.fork("x").normal(width)
        y = effect * beta + pleiotropic_effect * beta * pleiotropic + theta + se * draws.fork("y").normal(width)
        kept = x.abs() > GENOME_WIDE_Z * se if exposure_spread else x.abs() < NULL_Z * se
        return {"x": x, "y": y, "pleiotropic": pleiotropic, "direct": direct, "mask": kept}

    def pairs(drawn: dict[str, Tensor]) -> Pairs:
        x = drawn["x"]
        return Pairs(x, torch.full_like(x, se), drawn["y"], torch.full_like(x, se), drawn["mask"])

    drawn = generate(lambda draws: study(draws, variants, spread), n, variants, seed, device)
    truth = {"effect": drawn["x"].new_full((n,), effect), **{name: drawn[name] for name in ("pleiotropic", "direct")}}
    if not whole_number("background", background, 0, 10**7):
        return Simulation(pairs(drawn), truth)
    random = generate(lambda draws: study(draws.fork("background"), background, 0), n, background, seed, device)
    return Simulation(pairs(drawn), truth, pairs(random))
