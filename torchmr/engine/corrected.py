"""What any method needs in order to fit data from `correct_selection`."""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchmr.data.batch import Batch
from torchmr.data.block import Block
from torchmr.data.status import Status, flag
from torchmr.engine.fitter import Fit
from torchmr.engine.overlap import Overlap
from torchmr.engine.terms import Columns, p_columns
from torchmr.inference.tails import Z_95, normal_log_p, normal_z

CORRECTED = ("selection", "selection and overlap")
NEGLIGIBLE = 1e-6


def is_corrected(block: Block) -> bool:
    return "shrinkage" in block


def restored(data: Batch) -> Batch:
    """The effects as they were, for a method that allows for selection itself."""
    columns = data.padded()
    x = columns["beta_exposure"] / columns["shrinkage"].nan_to_num(1.0)
    if "rho" in columns:
        error = columns["se_outcome"] * (x - columns["beta_exposure"]) / columns["se_exposure"]
        data = data.with_column("beta_outcome", columns["beta_outcome"] + (columns["rho"] * error).nan_to_num(0, 0, 0))
    return data.with_column("beta_exposure", x).without_columns("shrinkage", "shrinkage_se")


def _slope(block: Block, y: Tensor) -> Tensor:
    weighted = block.used() * block["beta_exposure"] / block["se_outcome"].square()
    information = (weighted * block["beta_exposure"]).sum(-1)
    return torch.where(block.used(), weighted * y, 0.0).sum(-1) / information.masked_fill(information == 0, 1.0)


def without_attenuation(block: Block) -> Block:
    """For a method that takes x's error to be independent of the truth, as it is not for a posterior mean.

    That error moves into y's.
    """
    if not is_corrected(block):
        return block
    (_, sx, y, sy), rho = block.pair(), block.columns.get("rho", 0.0)
    moved = _slope(block, y)[..., None] * sx
    wider = torch.where(block.used(), sy.square() + moved * (moved - 2 * rho * sy), 1.0).sqrt()
    kept = {name: column for name, column in block.columns.items() if name not in ("rho", "rho_se")}
    return replace(block, columns=kept | {"se_exposure": sx * NEGLIGIBLE, "se_outcome": wider})


def with_correction_error(fit: Fit, block: Block) -> Fit:
    """The rows, labelled, and widened by the uncertainty of the correction, which all of a pair's variants share."""
    overlap = Overlap.of(block)
    with torch.no_grad():
        ratio, factor = block["beta_exposure"] * block["se_outcome"] / block["se_exposure"], block["shrinkage"]
        spurious, by_rho = _slope(block, ratio) * overlap.rho, _slope(block, ratio * (1 / factor - 1)) * overlap.se
        lowest = pad(block["selection_z"].masked_fill(~block.used(), math.inf), (0, 1), value=math.inf).amin(-1)
        chosen_at = normal_log_p(lowest).exp()
        relative = block.mean(block["shrinkage_se"])
    terms = {}
    for term, columns in fit.terms.items():
        if "estimate" in columns:
            extra = torch.hypot((columns["estimate"].detach() - spurious) * relative.nan_to_num(0.0), by_rho)
            columns = columns | _widened(columns, extra)
        status = columns.get("status", torch.zeros_like(relative, dtype=torch.int8))
        added = {"status": flag(Status.SELECTION_MISMATCH, relative.isnan(), status)}
        terms[term] = columns | added | {"corrected": overlap.known.to(torch.int8), "p_selection": chosen_at}
    return replace(fit, terms=terms)


@torch.no_grad()
def _widened(columns: Columns, extra: Tensor) -> Columns:
    estimate, missing = columns["estimate"], torch.full_like(extra, math.nan)
    se, low, high, power = (columns.get(name, missing) for name in ("se", "ci_low", "ci_high", "neg_log10_p"))
    factor = ((extra / torch.where(se > 0, se, (high - low) / (2 * Z_95))).square() + 1).sqrt().nan_to_num(1.0, 1.0)
    wider = {"se": se * factor, "ci_low": estimate - (estimate - low) * factor}
    wider |= {"ci_high": estimate + (high - estimate) * factor}
    wider |= p_columns(normal_log_p(normal_z(-power * math.log(10)) / factor))
    return {name: values for name, values in wider.items() if name in columns}
