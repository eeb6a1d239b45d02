"""The designs for int2MR: one study of each group, and a combined one."""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from torchmr.data.grouped import GroupedPairs
from torchmr.data.options import between, one_of, whole_number
from torchmr.inference.draws import Draws
from torchmr.simulate.base import Simulation, correlated_studies, generate, ld_blocks


def int2mr(
    n: int = 1,
    *,
    design: Literal["gwas", "paper"] = "gwas",
    effect: float = 0.1,
    interaction: float = 0.1,
    combined: int = 40_000,
    variants: int | None = None,
    overlap: float = 0.0,
    ld: float = 0.0,
    background: int = 0,
    seed: int = 0,
    device: str | torch.device = "cpu",
) -> Simulation[GroupedPairs]:
    """Simulate `n` sets of the studies `combined`, `group0` and `group1`, with shares 0.5, 0 and 1.

    "gwas" has 150 variants with exposure effects of 0.015 + Exp(mean 0.008) and direct effects of sd 0.003, and
    standard errors of 0.0025, 0.007 in the groups and 1/√combined. "paper" has 300 variants with effects from
    0.1 to 0.2 and direct effects of sd 0.02, and groups of 2,000 and 1,000 with errors of 1.75/√size.

    `combined` is that study's size, and 0 leaves it out. `overlap` is the correlation of its errors with each
    group's, and `ld` that of neighbours within blocks of ten; the data carry both matrices. `background` adds
    that many variants without effects. The truth holds `group0` and `interaction`.
    """
    paper = one_of("design", design, "gwas", "paper") == "paper"
    width = whole_number("variants", (300 if paper else 150) if variants is None else variants, 1, 10**6)
    shares = {"combined": 0.5, "group0": 0.0, "group1": 1.0}
    size = max(whole_number("combined", combined, 0, 10**9), 1)
    errors = (
        [0.0105, *(1.75 / math.sqrt(m) for m in (size, 2000, 1000))] if paper else [0.0025, size**-0.5, 0.007, 0.007]
    )
    kept = [0, 1, 2, 3] if combined else [0, 2, 3]
    noise_corr = torch.eye(4, dtype=torch.float64, device=device)
    noise_corr[1, 2:] = noise_corr[2:, 1] = between("overlap", overlap, -0.7, 0.7, ends=True)
    se, noise_corr = noise_corr.new_tensor(errors)[kept], noise_corr[kept][:, kept]
    between("effect", effect, -math.inf, math.inf)
    between("interaction", interaction, -math.inf, math.inf)
    slopes = se.new_tensor([1, *(effect + share * interaction for share in shares.values())])[kept]
    direct = se.new_tensor([0, *[0.02 if paper else 0.003] * 3])[kept]
    linkage = ld_blocks(width, ld, se.device) if between("ld", ld, -1, 1) else None

    def studies(draws: Draws) -> dict[str, Tensor]:
        uniform, signs = draws.fork("size").uniform(width), draws.fork("sign").normal(width).sign()
        gamma = (0.1 + 0.1 * uniform if paper else 0.015 - 0.008 * uniform.log()) * signs
        truth = gamma[..., None] * slopes + direct * correlated_studies(draws.fork("direct"), width, len(se))
        noise = se * correlated_studies(draws.fork("noise"), width, len(se), noise_corr)
        return {"beta": truth + noise if linkage is None else linkage @ truth + torch.linalg.cholesky(linkage) @ noise}

    def nulls(draws: Draws) -> dict[str, Tensor]:
        return {"beta": se * correlated_studies(draws.fork("background"), background, len(se), noise_corr)}

    def grouped(beta: Tensor, **matrices: Any) -> GroupedPairs:
        errors, used = se.expand_as(beta).clone(), dict(list(shares.items())[not combined :])
        return GroupedPairs(beta[..., 0], errors[..., 0], beta[..., 1:], errors[..., 1:], used, **matrices)

    beta = generate(studies, n, 4 * width, seed, device)["beta"]
    data = grouped(beta, noise_corr=noise_corr if overlap else None, ld=linkage)
    truth = {"group0": se.new_full((n,), effect), "interaction": se.new_full((n,), interaction)}
    if not whole_number("background", background, 0, 10**7):
        return Simulation(data, truth)
    return Simulation(data, truth, grouped(generate(nulls, n, 4 * background, seed, device)["beta"]))
