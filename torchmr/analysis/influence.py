"""Every variant's influence on an estimate, from one backward pass."""

import math
from typing import Any

import torch
from torch import Tensor

from torchmr.data.batch import Batch
from torchmr.data.result import Term
from torchmr.data.weights import counted, weighted
from torchmr.engine.driver import check_data
from torchmr.engine.likelihood import flat_block
from torchmr.methods.registry import Choice, as_methods


def influence(method: Choice, data: Batch, term: Term | None = None, **arguments: Any) -> Tensor:
    """How far each variant moves its pair's estimate, as [..., snp]; NaN for a variant or pair without one.

    It is the estimate's derivative in how often the variant counts, so leaving the variant out changes the
    estimate by about minus this. That understates a variant that carries much of the weight.
    `arguments` go to the method's call.
    """
    (model,) = as_methods(method)
    check_data(model, data)
    if model.runs.reweighted_by is None or data.has("ld"):
        what = f"{model.name} with ld" if data.has("ld") else model.name
        raise ValueError(f"There is no influence for {what}. Refit without each variant.")
    shape = (*data.batch_shape, data.lengths["snp"])
    with torch.inference_mode(False), torch.enable_grad():
        ones = torch.ones(shape, dtype=torch.float64, device=data.device, requires_grad=True)
        result = model((counted if model.runs.reweighted_by == "counts" else weighted)(data, ones), **arguments)
        estimate = (result if term is None else result[term]).estimate
        (gradient,) = torch.autograd.grad(estimate.nansum(), ones)
    used = flat_block(data)["mask"].view(shape) & estimate.isfinite()[..., None]
    return gradient.masked_fill(~used, math.nan).to(data.dtype)
