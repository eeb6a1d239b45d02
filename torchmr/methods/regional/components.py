"""IVW and GMM on the principal components of a region's variants."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from torchmr.data.block import Block
from torchmr.data.declarations import Shows
from torchmr.data.options import between, one_of
from torchmr.data.status import Status, flag
from torchmr.data.summary import Row, number, probability
from torchmr.engine.fitter import Job
from torchmr.engine.regions import SIDES, Region, median_size
from torchmr.engine.regression import Sums
from torchmr.engine.strength import LEAST_F
from torchmr.engine.terms import Columns, normal_term, p_columns, spread_df, t_term
from torchmr.inference.crossing import first_crossing
from torchmr.inference.implicit import attach_root, first_order_only
from torchmr.inference.tails import chi2_log_p
from torchmr.methods.regional.base import PICTURES, STANDARD, Regional, describe_check

ANGLES, ZOOMS, POINTS = 100, 4, 21


def components(x: Tensor, sy: Tensor, ld: Tensor, share: float) -> Tensor:
    """[snp, component]: the fewest leading directions of the weighted LD whose squared eigenvalues pass the share."""
    weights = x.abs() / sy
    matrix = ld * (weights[:, None] * weights) / weights.detach().max() ** 2
    values, vectors = (each.flip(-1) for each in torch.linalg.eigh(matrix.detach()))
    count = min(int((values.square().cumsum(0) <= share * values.square().sum()).sum()) + 1, len(x))
    leading, rest = vectors[:, :count], vectors[:, count:]
    if not matrix.requires_grad:
        return leading
    # Only the span matters, and the trailing eigenvalues coincide, so each leading vector moves only towards those.
    gaps = (values[:count] - values[count:, None]).clamp(min=1e-12)
    return first_order_only(leading + rest @ (rest.T @ (matrix - matrix.detach()) @ leading / gaps))


class _Components(Regional):
    shows = Shows(pictures=PICTURES, variants=("reversed_snp",))
    share: float

    def fit_pair(self, basis: Tensor, ld: Tensor, sizes: Tensor, *effects: Tensor) -> tuple[Columns, Status]:
        raise NotImplementedError

    def fit_region(self, region: Region, job: Job) -> Columns:
        ld, rows, statuses = region.ld, [], []
        for sizes, x, sx, y, sy in zip(region.sizes.T, *region.pair(), strict=True):
            basis = components(x, sy, ld, self.share)
            row, status = self.fit_pair(basis, ld, sizes, x, sx, y, sy)
            if row:
                df = ld.new_tensor(basis.shape[1] - 1)
                row |= p_columns(chi2_log_p(row["q"], df).masked_fill(df == 0, math.nan), "q_") | {
                    "n_components": df + 1
                }
            rows.append(row)
            statuses.append(Status.WEAK_INSTRUMENTS if row and not status and row["f"] < LEAST_F else status)
        missing = ld.new_tensor(math.nan)
        columns = {name: torch.stack([row.get(name, missing) for row in rows]) for name in self.numbers}
        return columns | {"status": ld.new_tensor(statuses, dtype=torch.int8)}

    @staticmethod
    def describe(rows: Mapping[Any, Row]) -> list[str]:
        row = rows["causal"]
        strength = f"{row['n_components']:.0f} components with F = {number(row['f'], 3)}"
        return [f"{strength}; heterogeneity p = {probability(row, 'q_')}.", *describe_check(row)]


def _covariance(basis: Tensor, scale: Tensor, ld: Tensor) -> Tensor:
    scaled = basis * scale[:, None]
    return scaled.T @ ld @ scaled


class PCIVW(_Components):
    """IVW on the leading principal components of all of a region's variants, so that none need be chosen.

    It needs the region's LD, which may be singular, and does not guard against linkage. See docs/regions.md.

    Parameters
    ----------
    effects : "random" or "fixed"
        As for `IVW`.
    share : float
        Of the squared eigenvalues, which the components must exceed.
    """

    name = "pcivw"
    assumes = "every signal of the region acts on the outcome only through the exposure"
    paper = (
        "Burgess, Zuber, Valdes-Marquez, Sun and Hopewell (2017). Mendelian randomization with fine-mapped genetic "
        "data: choosing from large numbers of correlated instrumental variables. Genetic Epidemiology."
    )
    numbers = (*STANDARD, "se_fixed", "n_components", "f", "q", "q_pvalue", "q_neg_log10_p")

    def __init__(self, effects: Literal["random", "fixed"] = "random", *, share: float = 0.99) -> None:
        super().__init__()
        self.effects, self.share = one_of("effects", effects, "random", "fixed"), between("share", share, 0, 1)

    def fit_pair(self, basis: Tensor, ld: Tensor, sizes: Tensor, *effects: Tensor) -> tuple[Columns, Status]:
        x, sx, y, sy = effects
        factors, failures = torch.linalg.cholesky_ex(torch.stack([_covariance(basis, se, ld) for se in (sy, sx)]))
        if failures.any():
            return {}, Status.SINGULAR_LD
        white = torch.linalg.solve_triangular(factors, basis.T @ torch.stack([x, y], 1), upper=False)
        line, df = Sums.of(*white[0].T).line(), x.new_tensor(basis.shape[1] - 1)
        random = self.effects == "random"
        columns = t_term(
            line.slope, line.se(df) if random else line.se_fixed, spread_df(df, line.q / df) if random else None
        )
        return columns | {"se_fixed": line.se_fixed, "q": line.q, "f": white[1, :, 0].square().mean()}, Status.OK


class PCGMM(_Components):
    """The same components, allowing for the errors of the exposure's effects and for heterogeneity.

    It needs the region's LD and both sample sizes, and does not guard against linkage. See docs/regions.md.

    Parameters
    ----------
    overdispersion : bool
        Allow for direct effects that average out.
    share : float
        As for `PCIVW`.
    """

    name = "pcgmm"
    assumes = "the direct effects of the region's signals average out"
    paper = (
        "Patel, Gill, Shungin, Mantzoros, Knudsen, Bowden and Burgess (2024). Robust use of phenotypic heterogeneity "
        "at drug target genes for mechanistic insights. Genetic Epidemiology."
    )
    numbers = (*STANDARD, "kappa", "n_components", "f", "q", "q_pvalue", "q_neg_log10_p")

    def __init__(self, overdispersion: bool = True, *, share: float = 0.99) -> None:
        super().__init__()
        self.overdispersion, self.share = (
            one_of("overdispersion", overdispersion, False, True),
            between("share", share, 0, 1),
        )

    def screen(self, block: Block, job: Job, status: Tensor) -> Tensor:
        sized = torch.stack([median_size(block, side) > 3 for side in SIDES]).all(0)
        return flag(Status.NO_SAMPLE_SIZE, ~sized, super().screen(block, job, status))

    def fit_pair(self, basis: Tensor, ld: Tensor, sizes: Tensor, *effects: Tensor) -> tuple[Columns, Status]:
        count, found = basis.shape[1], []
        for n, beta, se in zip(sizes, effects[::2], effects[1::2], strict=True):
            weights = (n * se.square() + beta.square()).reciprocal()
            inverse, failure = torch.linalg.inv_ex(_covariance(basis, weights.sqrt(), ld))
            marginal = basis.T @ (weights * beta)
            unexplained = 1 - marginal @ inverse @ marginal
            if failure or not (0 < unexplained <= 1 and n > count):
                return {}, Status.LD_MISMATCH
            variance = inverse * unexplained / (n - count + 1)
            unit = (variance.trace().detach() / count).sqrt()
            found.append((inverse @ marginal / unit, variance / unit**2, unit))
        (x, vx, unit_x), (y, vy, unit_y) = found
        moments = _Moments(x, y, vx, vy)
        plain, spread, slope = moments.solve(self.overdispersion and count > 1)
        information = x @ torch.linalg.solve(moments.covariance(slope, spread), x)
        columns = normal_term(slope * unit_y / unit_x, information.rsqrt() * unit_y / unit_x)
        columns |= {"kappa": spread * unit_y**2 * sizes[1], "q": moments.q(plain, 0 * spread)}
        return columns | {"f": x @ torch.linalg.solve(vx, x) / count}, Status.OK


class _Moments:
    """The components' effects on the two traits, in units of their typical errors."""

    def __init__(self, x: Tensor, y: Tensor, vx: Tensor, vy: Tensor) -> None:
        self.x, self.y, self.vx, self.vy = x, y, vx, vy

    def covariance(self, slope: Tensor, spread: Tensor) -> Tensor:
        return (
            self.vy
            + slope[..., None, None].square() * self.vx
            + torch.diag_embed(spread[..., None].expand(*spread.shape, len(self.x)))
        )

    def _pull(self, slope: Tensor, spread: Tensor) -> tuple[Tensor, Tensor]:
        residual = self.y - slope[..., None] * self.x
        return residual, torch.linalg.solve_ex(self.covariance(slope, spread), residual[..., None])[0][..., 0]

    def q(self, slope: Tensor, spread: Tensor) -> Tensor:
        return torch.linalg.vecdot(*self._pull(slope, spread))

    def _score(self, slope: Tensor, spread: Tensor) -> Tensor:
        pull = self._pull(slope, spread)[1]
        return pull @ self.x + slope * torch.linalg.vecdot(pull @ self.vx, pull)

    @torch.no_grad()
    def _least(self, spread: Tensor) -> Tensor:
        """Q can have several minima, so all directions are scanned."""
        angles = (torch.arange(ANGLES, dtype=spread.dtype, device=spread.device) + 0.5) * math.pi / ANGLES - math.pi / 2
        for _ in range(ZOOMS + 1):
            best, step = angles[self.q(angles.tan(), spread).argmin()], angles[1] - angles[0]
            angles = best + step * torch.linspace(-1, 1, POINTS, dtype=spread.dtype, device=spread.device)
        return best.tan()

    def solve(self, dispersed: bool) -> Tensor:
        """The plain slope, the spread that brings its Q down to its degrees of freedom, and the slope with that."""
        zero, df = self.x.new_zeros(()), len(self.x) - 1
        with torch.no_grad():
            plain, spread = self._least(zero), zero
            if dispersed and (q := self.q(plain, zero)) > df:
                most = (self.y - plain * self.x).square().sum() / df
                share = first_crossing(
                    lambda at, _: (df / self.q(plain, at * most) - 1) / (1 - df / q), zero[None] + 0.5, zero[None] + 1
                )
                spread = share[0] * most
            start = torch.stack([plain, spread, self._least(spread) if spread > 0 else plain])[:, None]

        def equations(at: Tensor) -> Tensor:
            return torch.stack([self._score(at[0], 0 * at[1]), self.q(at[0], at[1]) - df, self._score(at[2], at[1])])

        free = torch.stack([spread >= 0, spread > 0, spread >= 0])[:, None]
        with torch.no_grad():
            start = attach_root(equations, start, free)
        return attach_root(equations, start, free)[:, 0]
