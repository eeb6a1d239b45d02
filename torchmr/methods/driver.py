"""Run a method over a batch, a block at a time, and put the answers back in the batch's order."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchmr.data.batch import Batch
from torchmr.data.block import Block, size_groups
from torchmr.data.cohort import Cohort
from torchmr.data.options import seed_number
from torchmr.data.result import PerVariant, Result
from torchmr.data.status import Status
from torchmr.inference.execution import Plan
from torchmr.methods.base import Columns, Fit, Job, Method, blank, missing


@dataclass(frozen=True)
class Part:
    """Flat columns for the pairs at `index`."""

    index: Tensor
    columns: Columns


def run(
    method: Method,
    data: Batch,
    seed: int,
    device: str | torch.device | None,
    compile: bool | None,
    brief: bool,
    inputs: Mapping[str, Any],
) -> Result:
    check_data(method, data)
    seed = seed_number(seed)
    for name in inputs:
        if name not in method.inputs:
            raise TypeError(f"{method.name} takes no {name!r} with its data. Options go to the constructor.")
    plan = Plan.make(data.device if device is None else device, data.n_variants * method.fits, compile)
    if method.broadcasts:
        return _run(method, data, seed, plan, brief, inputs)
    # Some solvers call autograd, which inference mode forbids. Leaving it turns gradients on.
    recording = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(recording):
        return _run(method, data, seed, plan, brief, inputs)


def check_data(method: Method, data: Any) -> None:
    if isinstance(data, Cohort):
        if not method.takes_cohort:
            raise TypeError(f"{method.name} needs summary statistics. See Cohort.to_pairs.")
        return
    if not isinstance(data, method.accepts):
        kind = method.accepts.__name__
        raise TypeError(f"{method.name} needs {kind}, not {type(data).__name__}. See help(mr.{kind}).")
    if data.has("ld") and not method.uses_ld:
        raise ValueError(f"{method.name} assumes independent variants. Clump them, and leave out ld.")


def _run(method: Method, data: Batch, seed: int, plan: Plan, brief: bool, inputs: Mapping[str, Any]) -> Result:
    counts, fits, variants = list[Part](), list[Part](), list[PerVariant]()
    chains: dict[int, Columns] = {}
    per_pair = max(1, method.fits)
    with plan.progress(method.name, data.batch_shape.numel() * per_pair) as plan:
        job, done = Job(plan, seed, data, brief, method.prepare(data, plan, **inputs)), 0
        for block, status in _blocks(method, data, job):
            found = {"n": block["n"], "n_dropped": block["n_dropped"], "status": status}
            counts.append(_part(block, found, data))
            done += block.index.numel() * per_pair
            fitted = block if method.broadcasts else block.select((status == 0).nonzero()[:, 0])
            if fitted.index.numel() or not fits:  # even with nothing to fit, the result has every column
                fit = method.fit_block(fitted, job)
                fits.append(_part(fitted, _named(fit), data))
                chains |= {i: {k: deliver(k, v, data) for k, v in own.items()} for i, own in fit.chains.items()}
                if fit.variants and not brief:
                    variants.append(_per_variant(fitted, fit.variants, data))
            plan.reach(done)
    found, columns = _assemble(counts, data), _assemble(fits, data)
    dropped = found["n_dropped"]
    if data.rows is not None:
        dropped = dropped + data.rows.dropped.to(data.device).view(data.batch_shape)
    terms = {
        term: _with_status({name: columns[f"{term}/{name}"] for name in names}, found["status"])
        for term, names in fit.terms.items()
    }
    settings = {
        **method.options,
        "seed": seed,
        "device": str(plan.device),
        **{name: value is not None for name, value in inputs.items()},
    }
    details = {name: columns[name] for name in fit.details}
    per_variant = _join(variants) if variants else None
    return method.result_type(
        method.name,
        data,
        found["n"],
        dropped,
        terms,
        details,
        per_variant,
        method.words,
        settings,
        method.describe,
        chains,
        method.optional_terms,
    )


def packed_blocks(data: Batch, plan: Plan, footprint: int, least_width: int, breadth: int = 1) -> Iterator[Block]:
    """Packed blocks of pairs with similar numbers of usable variants."""
    budget = plan.memory // 2 // breadth  # a block is held in several forms while its replicates run
    for raw in data.blocks(budget, footprint, expanded=True):
        flat = raw.clean(plan.device).flatten()
        if len(flat.index) == 0:
            yield flat.pack(least_width)
        for rows, width in size_groups(flat["n"], budget, footprint, flat.power):
            yield flat.select(rows).pack(max(width, least_width))


def _blocks(method: Method, data: Batch, job: Job) -> Iterator[tuple[Block, Tensor]]:
    plan, least = job.plan, method.min_snps(data)
    blocks: Iterator[Block]
    if method.broadcasts:
        blocks = (raw.clean(plan.device) for raw in data.blocks(plan.stream, 1, expanded=data.has("ld")))
    else:
        blocks = packed_blocks(data, plan, method.footprint, least, method.breadth(data))
    for block in blocks:
        status = Status.TOO_FEW_VARIANTS.where(block["n"] < least, torch.zeros_like(block["n"], dtype=torch.int8))
        yield block, method.screen(block, job, status)


def _named(fit: Fit) -> Columns:
    rows = {f"{term}/{name}": value for term, columns in fit.terms.items() for name, value in columns.items()}
    return rows | fit.details


def deliver(name: str, value: Tensor, data: Batch) -> Tensor:
    """Outputs take the inputs' device and precision, but float32 could not hold a small p-value."""
    narrow = value.is_floating_point() and "pvalue" not in name and not name.endswith("log10_p")
    return value.to(data.device, data.dtype if narrow else None)


def _part(block: Block, columns: Columns, data: Batch) -> Part:
    shape, flat = block.index.shape, {}
    for name, value in columns.items():
        own = value.shape[len(shape) :]
        flat[name] = deliver(name, value, data).expand((*shape, *own)).reshape((shape.numel(), *own))
    return Part(block.index.flatten().to(data.device), flat)


def _assemble(parts: list[Part], data: Batch) -> Columns:
    """Whole columns, shaped like the batch. Pairs that no part holds are NaN, or -1 for a code or count."""
    total, whole = data.batch_shape.numel(), {}
    index = torch.cat([part.index for part in parts])
    in_order = len(index) == total and bool((index[1:] > index[:-1]).all())
    for name in list(parts[0].columns):
        values = torch.cat([part.columns.pop(name) for part in parts]) if len(parts) > 1 else parts[0].columns[name]
        if not in_order:
            values = values.new_full((total, *values.shape[1:]), missing(values)).index_copy(0, index, values)
        whole[name] = values.view((*data.batch_shape, *values.shape[1:]))
    return whole


def _with_status(columns: Columns, screened: Tensor) -> Columns:
    """Give a term its final status. A pair that was screened out has no numbers."""
    refused = screened != 0
    status = torch.where(refused, screened, columns.pop("status", screened))
    status = Status.NUMERICAL_FAILURE.where(~columns["estimate"].isfinite(), status)
    return blank(columns, refused) | {"status": status}


def _per_variant(block: Block, columns: Columns, data: Batch) -> PerVariant:
    mask = block["mask"]
    pair, slot = block.index[:, None].expand_as(mask)[mask], block["slot"][mask]
    values = {name: deliver(name, value[mask], data) for name, value in columns.items()}
    return PerVariant(pair.to(data.device), slot.to(data.device), values)


def _join(parts: list[PerVariant]) -> PerVariant:
    values = {name: torch.cat([part.values[name] for part in parts]) for name in parts[0].values}
    return PerVariant(torch.cat([part.pair for part in parts]), torch.cat([part.slot for part in parts]), values)
