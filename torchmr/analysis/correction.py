"""`correct_selection`."""

import math

import torch

from torchmr.data.block import usable
from torchmr.data.options import between
from torchmr.data.pairs import Pairs
from torchmr.engine.independence import independent_subset
from torchmr.engine.selection import Threshold
from torchmr.engine.shrinkage import SPREADS, shrink
from torchmr.inference.execution import Plan, join


def correct_selection(pairs: Pairs, p: float | None = None, *, rho: float | None = None) -> Pairs:
    """The pairs without the winner's curse and the bias from sample overlap, for any method to fit.

    Each exposure effect becomes its posterior mean, and each outcome effect loses the error that it shares with that.
    A variant that misses the threshold is left out, as is one in LD with a stronger one. Gradients pass through.
    See docs/selection.md.

    Parameters
    ----------
    p : float, optional
        The threshold that chose the variants in the exposure's study, or 1 if another study chose them. By default it
        is the one that `prepare` recorded, or else the one that the variants show.
    rho : float, optional
        The correlation of the two studies' errors. By default the data's. Without one, only selection is corrected.
    """
    if not isinstance(pairs, Pairs):
        raise TypeError(
            f"The correction for selection is for one exposure and one outcome, not for {type(pairs).__name__}. "
            "int2MR and FLOW-MR allow for selection themselves."
        )
    if pairs.has("shrinkage"):
        raise ValueError("These pairs are already corrected for selection.")
    if pairs.selection and pairs.selection.source == "rerandomised":
        raise ValueError("Rerandomised instruments are for rivw, which has its own correction.")
    p = None if p is None else between("p", p, 1e-300, 1, ends=True)
    pairs = pairs.stating(rho)
    columns = pairs.block().columns
    x, sx, y, sy = (columns[f"{kind}_{side}"].double() for side in ("exposure", "outcome") for kind in ("beta", "se"))
    used = usable(x, sx) & columns.get("mask", True)
    if pairs.has("ld"):
        pairs = independent_subset(pairs)[0]
        used = used & pairs.padded()["mask"]
    z = torch.where(used, x, 0.0) / torch.where(used, sx, 1.0)
    threshold = Threshold.of(z, used, columns, pairs.selection, p)

    # The prior is the exposure's alone, so a grid's outcomes share it.
    inputs = torch.broadcast_tensors(z, threshold.z, threshold.passed)
    shape, flat = inputs[0].shape, [each.reshape(each.shape[:-1].numel(), each.shape[-1]) for each in inputs]
    runs = Plan.make(pairs.device).chunks(len(flat[0]), shape[-1] * len(SPREADS) // 4, cached=True)
    factor, error = join([shrink(*(each[run] for each in flat)) for run in runs])
    factor, error = factor.view(shape), error.detach().view(shape[:-1]).masked_fill(threshold.missed, math.nan)

    changed = {"selection_z": threshold.z, "shrinkage": factor, "shrinkage_se": error[..., None].expand(shape)}
    changed["beta_exposure"] = torch.where(threshold.passed, factor * torch.where(used, x, 0.0), math.nan)
    if "rho" in columns:
        changed["beta_outcome"] = y - columns["rho"].nan_to_num(0.0) * sy.nan_to_num(0.0, 0.0, 0.0) * z * (1 - factor)
    dtype, pairs = pairs.dtype, pairs.without_columns("z_from_p")
    for name, column in changed.items():
        pairs = pairs.with_column(name, column.to(dtype))
    return pairs
