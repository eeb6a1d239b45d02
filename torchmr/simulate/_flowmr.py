"""The designs for FLOW-MR: childhood traits from small studies, adult ones from large studies, and an outcome."""

import torch
from torch import Tensor

from torchmr.data.options import between, whole_number
from torchmr.data.traits import Traits
from torchmr.inference.draws import Draws
from torchmr.simulate.base import Simulation, correlated_studies, generate

SPIKE_SD, SLAB_SD, SLAB_SHARE = 0.008, 0.04, 0.1
CHILD_SE, ADULT_SE, OUTCOME_SE = 0.025, 0.003, 0.02
SELECTION_Z = 5.0


def flowmr(
    n: int = 1,
    *,
    traits: int = 3,
    variants: int = 1000,
    overlap: float = 0.0,
    background: int = 0,
    seed: int = 0,
    device: str | torch.device = "cpu",
) -> Simulation[Traits]:
    """Simulate `n` life courses, and keep the variants whose true z-score in some exposure exceeds 5.

    Each trait's own effects come from a spike and slab, with sds 0.008 and 0.04 and a slab share of 0.1.

    - 3 traits: `child` acts on `adult` by 0.7 and on `outcome` by 0.3, and `adult` on `outcome` by 1.
    - 7 traits: three childhood lipids act on their adult ones by 1, and adult LDL on the outcome by 0.8.
    - Any other number: a chain, in which each trait acts on the next by 0.5 and the first on the last by 0.3.

    `overlap` is the correlation of the errors of every two studies; the data carry the matrix. `background` adds
    that many variants without effects. The truth holds `direct` and `total`, as [..., outcome, exposure].
    """
    names, stages, errors, effects = _design(whole_number("traits", traits, 2, 30))
    whole_number("variants", variants, 1, 10**7)
    se = torch.tensor(errors, dtype=torch.float64, device=device)
    identity, direct = torch.eye(traits, dtype=se.dtype, device=se.device), se.new_zeros(traits, traits)
    for (exposure, outcome), value in effects.items():
        direct[outcome, exposure] = value
    total = torch.linalg.inv(identity - direct)
    noise_corr = identity + (1 - identity) * between("overlap", overlap, 0, 0.99, ends=True)

    def studies(draws: Draws) -> dict[str, Tensor]:
        slab = draws.fork("slab").uniform(variants * traits).view(-1, variants, traits) < SLAB_SHARE
        own = correlated_studies(draws.fork("own"), variants, traits)
        truth = torch.where(slab, SLAB_SD * own, SPIKE_SD * own) @ total.T
        beta = truth + se * correlated_studies(draws.fork("noise"), variants, traits, noise_corr)
        return {"beta": beta, "mask": ((truth / se)[..., :-1].abs() > SELECTION_Z).any(2)}

    def nulls(draws: Draws) -> dict[str, Tensor]:
        return {"beta": se * correlated_studies(draws.fork("background"), background, traits, noise_corr)}

    def collected(drawn: dict[str, Tensor], matrix: Tensor | None) -> Traits:
        return Traits(drawn["beta"], se.expand_as(drawn["beta"]).clone(), names, stages, matrix, drawn.get("mask"))

    data = collected(generate(studies, n, variants * traits, seed, device), noise_corr if overlap else None)
    truth = {"direct": direct.expand(n, -1, -1), "total": (total - identity).expand(n, -1, -1)}
    if not whole_number("background", background, 0, 10**7):
        return Simulation(data, truth)
    return Simulation(data, truth, collected(generate(nulls, n, background * traits, seed, device), None))


def _design(traits: int) -> tuple[list[str], list[int], list[float], dict[tuple[int, int], float]]:
    """Names, stages, standard errors, and direct effects by (exposure, outcome)."""
    if traits == 3:
        effects = {(0, 1): 0.7, (0, 2): 0.3, (1, 2): 1.0}
        return ["child", "adult", "outcome"], [0, 1, 2], [CHILD_SE, ADULT_SE, OUTCOME_SE], effects
    if traits == 7:
        names = [f"{lipid}_{age}" for age in ("child", "adult") for lipid in ("ldl", "hdl", "tg")]
        effects = {(0, 3): 1.0, (1, 4): 1.0, (2, 5): 1.0, (3, 6): 0.8}
        return [*names, "outcome"], [0, 0, 0, 1, 1, 1, 2], [CHILD_SE] * 3 + [ADULT_SE] * 3 + [OUTCOME_SE], effects
    errors = [CHILD_SE if k < traits // 4 else ADULT_SE for k in range(traits - 1)]
    effects = {(k, k + 1): 0.5 for k in range(traits - 1)} | {(0, traits - 1): 0.3}
    return [*(f"trait_{k}" for k in range(1, traits)), "outcome"], list(range(traits)), [*errors, OUTCOME_SE], effects
