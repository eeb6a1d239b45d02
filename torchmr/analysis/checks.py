"""Descriptive statistics of a flat block's variants. Each gives columns for the pairs, and columns for the variants.

`diagnostics` runs them over a batch. Pictures and the report call them for one pair, and so need no method.
"""

import math
from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchmr.data.batch import Batch
from torchmr.data.block import Block
from torchmr.data.pairs import Pairs
from torchmr.data.status import Status, flag
from torchmr.engine.ratios import Ratios
from torchmr.engine.regression import InterceptLine, Line, Sums, block_sums, line_with_intercept
from torchmr.engine.strength import i2_gx
from torchmr.engine.terms import Columns, blank, heterogeneity, normal_term, p_columns, spread_df, t_term
from torchmr.inference.tails import normal_log_p, t_log_p

Found = tuple[Columns, Columns]
PREVALENCES = (0.001, 0.5)  # between which an unknown one is taken to lie
STEIGER_COLUMNS = tuple(f"{kind}_{side}" for kind in ("n", "eaf", "prevalence") for side in ("exposure", "outcome"))


def of_one_pair(check: Callable[[Block], Found], pair: Pairs) -> tuple[dict[str, float], pd.DataFrame]:
    """A check of one pair, all of whose variants are usable."""
    pairs, variants = check(with_prevalence(pair).block().clean(pair.device).flatten())
    by_variant = pd.DataFrame({name: values[0].numpy() for name, values in variants.items()})
    return {name: values.item() for name, values in pairs.items()}, by_variant


def f_statistics(block: Block) -> Columns:
    f, mask = (block["beta_exposure"] / block["se_exposure"]).square(), block["mask"]
    columns = {"mean_f": (f * mask).sum(1) / block["n_snps"], "min_f": f.masked_fill(~mask, math.inf).amin(1)}
    return columns | {"n_weak": ((f < 10) & mask).sum(1).double()}


def strength(block: Block) -> Found:
    (x, sx, _, sy), used = block.pair(), block["mask"].double()
    shares = {"i2_gx": i2_gx(x, sx, sy, used, used), "i2_gx_unweighted": i2_gx(x, sx, used, used, used)}
    return f_statistics(block) | blank(shares, block["n_snps"] < 2), {}


def about_origin(block: Block) -> Found:
    """The random-effects line through the origin, with Cochran's Q."""
    sums, status = block_sums(_by_side(block))
    status = flag(Status.NO_EXPOSURE_EFFECT, sums.xx == 0, status)
    line, df = sums.line(), (block["n_snps"] - 1).double()
    columns = blank(t_term(line.slope, line.se(df), spread_df(df, line.q / df)), status != 0)
    return columns | _heterogeneity(line, block, df, flag(Status.TOO_FEW_VARIANTS, df < 1, status)), {}


def about_intercept(block: Block) -> Found:
    """The intercept of Egger's line, with Rücker's Q."""
    block = _by_side(block)
    line = line_with_intercept(block, lambda: block_sums(block)[0])
    columns = {"intercept": line.intercept, "intercept_se": line.intercept_se}
    columns |= p_columns(t_log_p(line.intercept / line.intercept_se, line.df), "intercept_")
    return blank(columns, line.status != 0) | _heterogeneity(line, block, (line.n - 2).clamp(min=0), line.status), {}


def _by_side(block: Block) -> Block:
    """A flat block with the flags that the closed forms take from a clean one."""
    used = block["mask"].double()
    x, y = block["beta_exposure"] * used, block["beta_outcome"] * used
    columns = {"beta_exposure": x, "beta_outcome": y, "used_exposure": used, "used_outcome": used}
    return Block(block.columns | columns, block.declared, block.index)


def _heterogeneity(line: Line | InterceptLine, block: Block, df: Tensor, status: Tensor) -> Columns:
    columns = heterogeneity(line.q, df.clamp(min=1), line.slope, _by_side(block)) | {
        "i2": (1 - df / line.q).clamp(min=0)
    }
    return blank(columns, status != 0) | {"df": df, "status": status}


def single_variant(block: Block) -> Found:
    ratios = Ratios.of_block(block)
    columns = normal_term(ratios.ratio, ratios.first_order.sqrt()) | {"se_second_order": ratios.second_order.sqrt()}
    return {}, blank(columns, ~ratios.used) | {"f": (block["beta_exposure"] / block["se_exposure"]).square()}


def leave_one_out(block: Block) -> Found:
    x, _, y, sy = block.pair()
    sums = Sums.without_each(x / sy, y / sy)
    line = sums.line()
    df = (block["n_snps"][:, None] - 2).double()
    return {}, blank(t_term(line.slope, line.se(df), spread_df(df, line.q / df)), sums.xx == 0)


def with_prevalence(pairs: Batch) -> Batch:
    """The pairs as `steiger` takes them, in which a trait with log odds or a prevalence is a disease."""
    for side in ("exposure", "outcome"):
        scale, name = pairs.labels.get(f"{side}_scale"), f"prevalence_{side}"
        if scale is None:
            continue
        words = np.append(scale.names.to_numpy(str), "")[scale.flat(pairs.batch_shape)]
        if pairs.has(name) or (words == "log_odds").any():
            binary, linear = (
                torch.from_numpy(np.isin(words, each)).to(pairs.device).view(*pairs.batch_shape, 1)
                for each in (["log_odds"], ["linear", "standardised", "sd"])
            )
            given = pairs.padded().get(
                name, torch.full(binary.shape, math.nan, dtype=torch.float64, device=pairs.device)
            )
            pairs = pairs.with_column(
                name, torch.where(binary, given.nan_to_num(0.0), given).masked_fill(linear, math.nan)
            )
    return pairs


def _sample_sizes(block: Block, side: str) -> Tensor:
    """[2, pair, snp]: the largest and the smallest size of a study of the trait's liability that is as precise."""
    sizes = block[f"n_{side}"].expand(2, -1, -1)
    if f"prevalence_{side}" not in block:
        return sizes
    given, frequency = block[f"prevalence_{side}"], block.columns.get(f"eaf_{side}", block.columns.get("eaf_exposure"))
    prevalence = torch.where((given > 0) & (given < 1), given, given.new_tensor(PREVALENCES)[:, None, None])
    # What a unit of log odds is on the liability scale.
    scale = (
        prevalence * (1 - prevalence) * (torch.special.ndtri(prevalence).square() / 2).exp() * math.sqrt(2 * math.pi)
    )
    variance = math.nan if frequency is None else 2 * frequency * (1 - frequency)
    return torch.where(given.isnan(), sizes, 1 / (variance * (scale * block[f"se_{side}"]).square()))


def steiger(block: Block, each: bool = True) -> Found:
    """Without a disease's prevalence, there is a verdict only if it is the same for any."""
    mask, f = block["mask"], (block.stacked("beta") / block.stacked("se")).square().transpose(0, 1)[:, None]
    sizes = torch.stack([_sample_sizes(block, side) for side in ("exposure", "outcome")]).masked_fill(~mask, 0.0)

    def test(r2: Tensor, n: Tensor) -> Columns:
        """From [side, bound, ...], for the two bounds that lie nearest each other."""
        forwards, backwards = r2[0, 0] > r2[1, 1], r2[0, 1] <= r2[1, 0]
        r2, n = (
            torch.stack([torch.where(forwards, v[0, 0], v[0, 1]), torch.where(forwards, v[1, 1], v[1, 0])])
            for v in (r2, n)
        )
        z = (r2[0].sqrt().atanh() - r2[1].sqrt().atanh()).abs() / (1 / (n - 3)).sum(0).sqrt()
        columns = {"r2_exposure": r2[0], "r2_outcome": r2[1], "correct_direction": forwards.double()}
        return blank(columns | {"z": z, **p_columns(normal_log_p(z))}, ~(forwards | backwards))

    r2 = (f / (f + sizes - 2)).masked_fill(~mask, 0.0)
    pairs = test(r2.sum(3), sizes.sum(3) / block["n_snps"])
    status = flag(
        Status.INCOMPLETE_VARIANTS, pairs["correct_direction"].isnan(), torch.zeros_like(mask[:, 0], dtype=torch.int8)
    )
    return pairs | {"status": flag(Status.NUMERICAL_FAILURE, ~pairs["z"].isfinite(), status)}, test(
        r2, sizes
    ) if each else {}
