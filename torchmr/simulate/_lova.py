"""The designs for LOVA: its paper's four scenarios, as summary statistics or as a cohort."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchmr.data.cohort import Cohort
from torchmr.data.options import between, one_of, seed_number, whole_number
from torchmr.data.pairs import Pairs
from torchmr.inference.draws import Draws
from torchmr.inference.execution import Plan
from torchmr.simulate.base import Simulation, generate, ld_blocks


class Scenario(NamedTuple):
    """Effects for each allele, [data set, snp]; the confounder has the effect 1 on both traits."""

    maf: Tensor
    exposure: Tensor  # with the path through the confounder
    direct: Tensor  # on the outcome, likewise
    invalid: Tensor

    @classmethod
    def draw(cls, draws: Draws, scenario: int, variants: int, invalid_share: float, confounding: float) -> "Scenario":
        one_of("scenario", scenario, 1, 2, 3, 4)
        count = round(between("invalid_share", invalid_share, 0, 1, ends=True) * variants) * (scenario > 1)
        maf = 0.1 + 0.2 * draws.fork("maf").uniform(variants)
        invalid = (torch.arange(variants, device=maf.device) < count).expand_as(maf)
        # A normal with sd 0.05, beyond one sd.
        strength = -0.05 * torch.special.ndtri(draws.fork("strength").uniform(variants) * math.erfc(0.5**0.5) / 2)
        mean, sd = (0.0, 0.15) if scenario == 2 else (0.1, 0.075)
        shared = (
            between("confounding", confounding, 0, math.inf) * draws.fork("shared").uniform(variants) * (scenario == 4)
        )
        own = mean + sd * draws.fork("direct").normal(variants)
        return cls(maf, strength + shared * invalid, (own + shared) * invalid, invalid)

    def scales(self, effect: float, ld: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """The raw slope that is `effect` between standardised traits, and the two traits' sds."""
        g, d = (values * (2 * self.maf * (1 - self.maf)).sqrt() for values in (self.exposure, self.direct))
        xx, xd, dd = (
            (a * (b if ld is None else b @ ld)).sum(1, keepdim=True) + noise
            for a, b, noise in ((g, g, 2), (g, d, 1), (d, d, 2))
        )
        ratio = effect * xd / xx.sqrt()
        outcome_sd = (ratio + (ratio.square() + (1 - effect**2) * dd).sqrt()) / (1 - effect**2)
        return effect * outcome_sd / xx.sqrt(), xx.sqrt(), outcome_sd


def lova(
    n: int = 1,
    *,
    scenario: int = 3,
    effect: float = 0.2,
    invalid_share: float = 0.3,
    confounding: float = 0.4,
    variants: int = 100,
    sample_size: int = 50_000,
    ld: float = 0.0,
    seed: int = 0,
    device: str | torch.device = "cpu",
) -> Simulation[Pairs]:
    """Simulate `n` pairs of GWAS of standardised traits, in separate samples.

    The first `invalid_share` of the variants have direct effects: none in scenario 1, N(0, 0.15²) in 2, and
    N(0.1, 0.075²) in 3 and 4. In 4 they also act on the confounder, by U(0, `confounding`). `ld` is the correlation
    of neighbours within blocks of ten, and the data carry its matrix. The truth holds `effect` and `invalid`.
    """
    between("effect", effect, -1, 1)
    size, width = between("sample_size", sample_size, 1, math.inf), whole_number("variants", variants, 1, 10**6)
    linkage = ld_blocks(width, ld, Plan.make(device).device) if between("ld", ld, -1, 1) else None

    def studies(draws: Draws) -> dict[str, Tensor]:
        truth = Scenario.draw(draws, scenario, width, invalid_share, confounding)
        slope, exposure_sd, outcome_sd = truth.scales(effect, linkage)
        se = (2 * truth.maf * (1 - truth.maf) * size).rsqrt()
        scores = torch.stack([truth.exposure / exposure_sd, (slope * truth.exposure + truth.direct) / outcome_sd]) / se
        noise = torch.stack([draws.fork(side).normal(width) for side in ("x", "y")])
        x, y = se * (scores + noise if linkage is None else scores @ linkage + noise @ torch.linalg.cholesky(linkage).T)
        return {"x": x, "y": y, "se": se, "invalid": truth.invalid}

    drawn = generate(studies, n, width, seed, device)
    pairs = Pairs(drawn["x"], drawn["se"], drawn["y"], drawn["se"].clone(), n_exposure=size, n_outcome=size, ld=linkage)
    return Simulation(pairs, {"effect": drawn["x"].new_full((n,), effect), "invalid": drawn["invalid"]})


def cohort(
    people: int = 50_000,
    *,
    scenario: int = 3,
    effect: float = 0.2,
    invalid_share: float = 0.3,
    confounding: float = 0.4,
    variants: int = 100,
    seed: int = 0,
    device: str | torch.device = "cpu",
) -> Simulation[Cohort]:
    """One cohort from the scenarios of `lova`, with both traits measured in the same people."""
    between("effect", effect, -1, 1)
    root = Draws(torch.zeros(1, dtype=torch.int64, device=Plan.make(device).device)).fork(seed_number(seed))
    truth = Scenario.draw(
        root.fork("variants"), scenario, whole_number("variants", variants, 1, 10**4), invalid_share, confounding
    )
    slope, exposure_sd, outcome_sd = truth.scales(effect, None)

    def persons(draws: Draws) -> dict[str, Tensor]:
        chance = draws.fork("genotype").uniform(variants)
        genotypes = (chance > (1 - truth.maf).square()).to(torch.int8) + (chance > 1 - truth.maf.square())
        shared, first, second = draws.fork("noise").normal(3).split(1, 1)
        x = genotypes.double() @ truth.exposure.T + shared + first
        y = slope * x + genotypes.double() @ truth.direct.T + shared + second
        return {"genotypes": genotypes, "x": x / exposure_sd, "y": y / outcome_sd}

    drawn = generate(persons, people, variants, seed, device)
    data = Cohort(drawn["genotypes"], drawn["x"][:, 0], drawn["y"][:, 0])
    return Simulation(data, {"effect": slope.new_tensor(effect), "invalid": truth.invalid[0]})
