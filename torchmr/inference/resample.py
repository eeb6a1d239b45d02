"""Replicates as a tensor axis, and their summaries."""

from collections.abc import Callable, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from torchmr.inference.draws import Draws
from torchmr.inference.execution import Plan, join
from torchmr.inference.fusion import Kernel

MOST_FAILED = 0.05  # the share of refits that may fail before the rest are no longer a fair sample

Replicates = Float[Tensor, "*batch replicate"]


def replicate(
    statistic: Callable[[Tensor, Draws], tuple[Tensor, ...]], draws: Draws, times: int, width: int, plan: Plan
) -> tuple[Tensor, ...]:
    """Compute `statistic(source, draws)` for `times` replicates of each problem: [problem, replicate, ...].

    Replicates of all problems run together, as many as fit in memory at `width` elements each. `source`
    gives the problem that each row replicates, and `draws` that row's own random numbers.
    """
    count = len(draws.key)
    parts = []
    for run in plan.chunks(count * times, width):
        flat = torch.arange(run.start, run.stop, device=draws.key.device)
        source = flat // max(times, 1)
        parts.append(statistic(source, draws[source].fork(flat % max(times, 1))))
    return tuple(output.unflatten(0, (count, times)) for output in join(parts))


def mean_and_variance(values: Replicates) -> tuple[Float[Tensor, "*batch"], Float[Tensor, "*batch"]]:
    """The sample mean and variance, leaving out NaN, which marks a failed replicate."""
    mean = values.nanmean(-1)
    used = values.isfinite().sum(-1)
    return mean, (values - mean[..., None]).square().nansum(-1) / (used - 1).clamp(min=0)


def quantiles(values: Replicates, levels: tuple[float, ...]) -> Float[Tensor, "level *batch"]:
    """Interpolated quantiles (R's default), leaving out NaN. torch's own refuses large inputs."""
    ordered = values.sort(-1).values
    last = (values.isnan().logical_not().sum(-1, keepdim=True) - 1).clamp(min=0)
    place = last * values.new_tensor(levels)
    low, high = ordered.gather(-1, place.floor().long()), ordered.gather(-1, place.ceil().long())
    return torch.lerp(low, high, place.frac()).movedim(-1, 0)


@torch.no_grad()
def perturb(kernel: Kernel, data: Sequence[Tensor], times: int, sources: int, seed: int, plan: Plan) -> Tensor:
    """The one output of `kernel(*data, *noise)`, as [problem, replicate, ...], for data of [problem, position].

    Each of the `sources` of noise is standard normal [replicate, position]. All problems share it, because drawing
    it afresh for each would cost more than the statistic. Their data differ, so their errors are barely correlated.
    """
    count, width = data[-1].shape
    root = Draws(torch.zeros(1, dtype=torch.int64, device=plan.device)).fork(seed)
    parts = []
    for run in plan.chunks(times, width, cached=True):
        draws = root.fork(torch.arange(run.start, run.stop, device=plan.device))
        noise = [draws.fork(source).normal(width) for source in range(sources)]
        outputs: list[Tensor] = []
        for rows in plan.chunks(count, noise[0].numel() // 2, cached=True):
            outputs.extend(plan.call(kernel, (), [column[rows] for column in data], noise))
            plan.advance(outputs[-1].shape[:2].numel())
        parts.append(torch.cat(outputs))
    return torch.cat(parts, 1)
