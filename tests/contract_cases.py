"""How the contract suite drives each registry entry: quick options, and data of the kind it takes."""

from dataclasses import dataclass, field

import torch
from helpers import EFFECTS, random_effects

import torchmr as mr


def answer(result):
    """The estimate, or what a method gives in its place."""
    return getattr(result, result.shows.answer)


def error(result):
    """The scale on which two answers are compared, which is 1 for a probability."""
    return result.se if result.shows.answer == "estimate" else torch.ones_like(answer(result))


class PairsKind:
    """Makes and alters one kind of data. Columns are dicts of [pair, snp, ...] tensors."""

    def columns(self, pairs, snps, seed=0):
        return dict(zip(EFFECTS, random_effects(pairs, snps, seed=seed), strict=True))

    def build(self, columns, mask=None):
        return mr.Pairs(**columns, mask=mask)

    def rescaled(self, columns, exposure, outcome):
        return {name: value * (exposure if "exposure" in name else outcome) for name, value in columns.items()}

    def overwhelming(self, snps):
        """Data whose p-value is far below the smallest float."""
        generator = torch.Generator().manual_seed(0)
        x, *noise = torch.randn(3, 1, snps, generator=generator, dtype=torch.float64)
        x = x + 2 * x.sign()
        return self.strong(x, 1e-3 * torch.stack(noise, -1))

    def strong(self, x, noise):
        return dict(zip(EFFECTS, (x, 1e-3 + 0 * x, x + noise[..., 0], 1e-3 + 0 * x), strict=True))


class GroupedKind(PairsKind):
    def columns(self, pairs, snps, seed=0):
        x, sx, y, sy = random_effects(pairs, snps, seed=seed)
        *_, noise, other = random_effects(pairs, snps, seed=seed + 100, slope=0)
        outcomes = torch.stack([y, 0.6 * x + noise / 2], -1), torch.stack([sy, other], -1)
        return dict(zip(EFFECTS, (x, sx, *outcomes), strict=True))

    def build(self, columns, mask=None):
        return mr.GroupedPairs(**columns, proportion=[0, 0.8], mask=mask)

    def strong(self, x, noise):
        y = torch.stack([x, 2 * x], -1) + noise
        return dict(zip(EFFECTS, (x, 1e-3 + 0 * x, y, 1e-3 + 0 * y), strict=True))


class TraitsKind(PairsKind):
    def columns(self, pairs, snps, seed=0):
        x, sx, y, sy = random_effects(pairs, snps, seed=seed)
        own, se, *_ = random_effects(pairs, snps, seed=seed + 100)
        middle = 0.5 * x + own / 2
        return {"beta": torch.stack([x, middle, y + 0.4 * middle], -1), "se": torch.stack([sx, se, sy], -1)}

    def build(self, columns, mask=None):
        return mr.Traits(**columns, mask=mask)

    def rescaled(self, columns, exposure, outcome):
        return {name: value * value.new_tensor([exposure, 1, outcome]) for name, value in columns.items()}

    def strong(self, x, noise):
        beta = torch.stack([x, x.flip(1) + noise[..., 0], x + noise[..., 1]], -1)
        return {"beta": beta, "se": 1e-3 + 0 * beta}


class RegionKind(PairsKind):
    """One causal variant among neighbours. The LD follows from `beta_place`, whose sign is the allele coding."""

    def columns(self, pairs, snps, seed=0, strength=12):
        place = torch.arange(1.0, snps + 1, dtype=torch.float64).expand(pairs, -1).clone()
        ld, generator = self.ld(place), torch.Generator().manual_seed(seed)
        noise = torch.linalg.cholesky(ld) @ torch.randn(2, pairs, snps, 1, generator=generator, dtype=torch.float64)
        signal = strength * 0.8 ** (place - 1)
        sx, sy = 0.01 + 0.002 * torch.rand(2, pairs, snps, generator=generator, dtype=torch.float64)
        x, y = (signal + noise[0, ..., 0]) * sx, (0.6 * signal + noise[1, ..., 0]) * sy
        return {"beta_exposure": x, "se_exposure": sx, "beta_place": place, "beta_outcome": y, "se_outcome": sy}

    def ld(self, place):
        signs, place = place.sign(), place.detach().abs().round()
        return signs[..., None] * signs[..., None, :] * 0.8 ** (place[..., None] - place[..., None, :]).abs()

    def build(self, columns, mask=None):
        sizes = {"n_exposure": 500_000, "n_outcome": 500_000, "eaf_exposure": [0.3] * columns["beta_place"].shape[-1]}
        scales = {"exposure_scale": "linear", "outcome_scale": "linear"}
        ld = self.ld(columns["beta_place"].detach())
        return mr.Pairs(*(columns[name] for name in EFFECTS), mask=mask, ld=ld, **sizes, **scales)

    def rescaled(self, columns, exposure, outcome):
        return super().rescaled(columns, exposure, outcome) | {"beta_place": columns["beta_place"]}

    def overwhelming(self, snps):
        return self.columns(1, 3, strength=150)


@dataclass
class Case:
    method: str
    options: dict = field(default_factory=dict)  # few replicates
    point: dict = field(default_factory=dict)  # further options that leave only a differentiable point estimate
    kind: PairsKind = field(default_factory=PairsKind)
    random: bool = False  # whether the seed matters
    monte_carlo: bool = False  # whether promises hold only to Monte Carlo error
    averaged: bool = False  # whether the estimate itself is a mean over replicates
    unit_free: bool = True  # False where the method's page names an exception
    has_units: bool = False  # whether its options are in the data's units
    tail_term: str | None = None  # the term whose p-value can underflow, if not the main one


LAPLACE = {"inference": "laplace"}
NUISANCE = {"rho": 0.1, "sd_exposure": [0.1, 1], "sd_outcome": [0, 0.01], "weights": [0.7, 0.3]}
CASES = {
    "ivw": Case("ivw"),
    "pcmr": Case("pcmr", {"n_boot": 40, "n_null": 5, "n_null_boot": 5}, {"n_boot": 0}, random=True, tail_term="single"),
    "weighted_median": Case("weighted_median", {"n_boot": 100}, random=True),
    "egger": Case("egger"),
    "simple_mode": Case("simple_mode", {"n_boot": 100}, random=True),
    "weighted_mode": Case("weighted_mode", {"n_boot": 100}, random=True),
    "divw": Case("divw"),
    "raps": Case("raps"),
    "conmix": Case("conmix"),
    "cml": Case("cml", {"sample_size": 50_000, "n_boot": 0}),
    "cml-perturbed": Case("cml", {"sample_size": 50_000, "n_boot": 40}, {"n_boot": 0}, random=True, averaged=True),
    "presso": Case("presso", {"n_boot": 100}, random=True),
    "conditional": Case("conditional", {"p_selection": 1, "rho": 0.3}),
    "rivw": Case("rivw", {"p_selection": 0.01, "rerandomised": True, "rho": 0.2}),
    "apss": Case("apss", {"intercepts": [1.1, 0.1, 0.1, 1.05]}),
    "cause": Case("cause", {"p_selection": 1} | NUISANCE, has_units=True),
    "coloc": Case("coloc", kind=RegionKind()),
    "coloc_susie": Case("coloc_susie", {"signals": 3}, kind=RegionKind()),
    "smr": Case("smr", kind=RegionKind()),
    "pcivw": Case("pcivw", point={"effects": "fixed"}, kind=RegionKind()),
    "pcgmm": Case("pcgmm", kind=RegionKind()),
    "mv_ivw": Case("mv_ivw", kind=TraitsKind()),
    "mv_egger": Case("mv_egger", kind=TraitsKind()),
    "lova": Case("lova", {"n_boot": 60, "n_perm": 30, "p_direct": 0.001}, {"n_boot": 0, "n_perm": 0}, random=True),
    "int2mr-laplace": Case("int2mr", LAPLACE, kind=GroupedKind()),
    "int2mr-hmc": Case("int2mr", {"target_ess": 100}, LAPLACE, GroupedKind(), random=True, monte_carlo=True),
    "flowmr-laplace": Case("flowmr", LAPLACE, kind=TraitsKind(), unit_free=False),
    # The authors' priors are quicker to sample, and the Laplace case has the default ones.
    "flowmr-hmc": Case(
        "flowmr",
        {"target_ess": 100, "second_stage": False},
        LAPLACE,
        TraitsKind(),
        random=True,
        monte_carlo=True,
        unit_free=False,
    ),
}
