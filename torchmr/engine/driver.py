"""Run a method over a batch, a block at a time, and put the answers back in the batch's order."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torchmr.data.batch import Batch
from torchmr.data.block import Block, size_groups
from torchmr.data.cohort import Cohort
from torchmr.data.options import seed_number
from torchmr.data.pairs import Pairs
from torchmr.data.result import PerVariant, Result
from torchmr.data.status import Status, flag
from torchmr.engine.corrected import CORRECTED, is_corrected, restored, with_correction_error
from torchmr.engine.fitter import BlockFitter, Fit, Job
from torchmr.engine.independence import crowded, independent_subset, may_be_correlated
from torchmr.engine.terms import Columns, blank, no_answer
from torchmr.inference.execution import Plan


@dataclass(frozen=True)
class Part:
    """Columns for the pairs at `index`, whose axes they start with."""

    index: Tensor
    columns: Columns


def run(
    methods: Sequence[BlockFitter],
    data: Batch,
    seed: int = 0,
    device: str | torch.device | None = None,
    compile: bool | None = None,
    brief: bool = False,
    inputs: Mapping[str, Any] | None = None,
) -> list[Result]:
    """Run one method, or several that take the same kind of block, so that each block is made once."""
    if isinstance(data, Batch) and data.has("ld") and methods[0].needs.ld == "refused":
        check_data(methods[0], data)
        if methods[0].needs.region:  # which takes every variant, and has no use for their LD
            return run(methods, data.without_columns("ld", "panel_size"), seed, device, compile, brief, inputs)
        subset, lost = independent_subset(data)
        return [_of_subset(result, lost) for result in run(methods, subset, seed, device, compile, brief, inputs)]
    if isinstance(data, Batch) and data.has("shrinkage") and methods[0].needs.uncorrected:
        data = restored(data)
    if isinstance(data, Batch) and data.has("panel_size") and methods[0].needs.ld == "required":
        data = data.without_columns("panel_size")  # such a method studies the correlations themselves
    if methods[0].needs.ld == "shared":
        check_data(methods[0], data)
        data = data.sharing_ld()
    results = _run(methods, data, seed_number(seed), device, compile, brief, inputs or {})
    if torch.compiler.is_compiling() or all(method.needs.region for method in methods):
        return results
    if not may_be_correlated(data) or data.transformed:
        return results
    close = crowded(data)
    return [
        each if method.needs.region else _doubted(each, close) for method, each in zip(methods, results, strict=True)
    ]


def _of_subset(result: Result, lost: Tensor) -> Result:
    terms = {term: columns | {"n_correlated": lost.to(result.data.dtype)} for term, columns in result.terms.items()}
    if "leads" in result.details:  # a method that uses the LD has more to go on
        result = replace(result, details=result.details | {"leads": result.details["leads"] & (lost == 0)})
    return replace(result, terms=terms, n_dropped=result.n_dropped + lost)


def _doubted(result: Result, close: Tensor) -> Result:
    terms = {
        term: columns | {"status": flag(Status.CORRELATED_VARIANTS, close, columns["status"])}
        for term, columns in result.terms.items()
    }
    return replace(result, terms=terms)


def _run(
    methods: Sequence[BlockFitter],
    data: Batch,
    seed: int,
    device: str | torch.device | None,
    compile: bool | None,
    brief: bool,
    inputs: Mapping[str, Any],
) -> list[Result]:
    for method in methods:
        check_data(method, data)
        for name in set(inputs) - ({"background"} if method.needs.background else set()):
            raise TypeError(f"{method.name} takes no {name!r} with its data. Options go to the constructor.")
    traced = methods[0].runs.closed_form and torch.compiler.is_compiling() and device is None
    if traced:  # such a call is not chunked, and could not ask a GPU about its memory
        plan = Plan(data.device, 0, 0)
    else:
        plan = make_plan(methods, data.n_variants, data.device if device is None else device, compile)
    if traced or (methods[0].runs.closed_form and data.size < plan.cache // 5):
        # One block and no bar: the quickest way for a small job, and one that torch.compile can trace whole.
        block = data.block(_annotations(methods)).clean(plan.device)
        return _fit(plan, methods, data, seed, brief, inputs, [block], ordered=True)
    if not methods[0].runs.closed_form and data.transformed:
        raise RuntimeError(f"{methods[0].name} stops by its data, so torch.func cannot transform it. Use backward.")
    # Solvers stop by the data, so inside a compiled network they run as they are.
    chunked = torch.compiler.disable(_in_chunks) if torch.compiler.is_compiling() else _in_chunks
    return chunked(plan, methods, data, seed, brief, inputs)


def make_plan(methods: Sequence[BlockFitter], variants: int, device: str | torch.device, compile: bool | None) -> Plan:
    """How to run the methods on pairs that have this many variants together."""
    plan = Plan.make(device, variants * sum(method.fits for method in methods))
    if compile is None:
        compile = any(variants * m.fits >= m.runs.compiles_from.get(plan.device.type, math.inf) for m in methods)
    return replace(plan, compiled=True) if compile else plan


def _in_chunks(plan: Plan, *job: Any) -> list[Result]:
    while True:
        try:
            return _follow(plan, *job)
        except (MemoryError, RuntimeError) as error:
            if (smaller := plan.after(error)) is None:
                raise
            plan = smaller


def _follow(
    plan: Plan, methods: Sequence[BlockFitter], data: Batch, seed: int, brief: bool, inputs: Mapping[str, Any]
) -> list[Result]:
    fits = sum(method.fits for method in methods)
    with ExitStack() as stack:
        if not methods[0].runs.closed_form:
            # Some solvers call autograd, which inference mode forbids. Leaving it turns gradients on.
            recording = torch.is_grad_enabled()
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(recording))
        names = ", ".join(method.name for method in methods)
        plan = stack.enter_context(plan.progress(names, data.batch_shape.numel() * max(1, fits)))

        def counted() -> Iterator[Block]:
            done = 0
            for block in _blocks(methods, data, plan):
                yield block
                done += block.index.numel() * max(1, fits)
                plan.reach(done)

        return _fit(plan, methods, data, seed, brief, inputs, counted(), ordered=False)


def _fit(
    plan: Plan,
    methods: Sequence[BlockFitter],
    data: Batch,
    seed: int,
    brief: bool,
    inputs: Mapping[str, Any],
    blocks: Iterable[Block],
    ordered: bool,
) -> list[Result]:
    """`ordered` says that the one block is the whole batch as it is, so nothing needs putting back in order."""
    job = Job(plan, seed, data, brief, together=tuple(methods), known={})
    runs = [_Run(method, replace(job, shared=method.prepare(data, plan, **inputs)), ordered) for method in methods]
    for block in blocks:
        job.known.clear()
        for each in runs:
            each.add(block)
    return [each.result({name: value is not None for name, value in inputs.items()}) for each in runs]


def check_data(method: BlockFitter, data: Any) -> None:
    if isinstance(data, Cohort):
        if not method.needs.cohort:
            raise TypeError(f"{method.name} needs summary statistics. See Cohort.to_pairs.")
        return
    needs, kind = method.needs, data_class(method)
    if not isinstance(data, kind):
        raise TypeError(
            f"{method.name} needs {kind.__name__}, not {type(data).__name__}. See help(mr.{kind.__name__})."
        )
    required = [*needs.columns, "ld"] if needs.requires_ld and data.shared_ld is None else needs.columns
    if absent := [name for name in required if not data.has(name)]:
        raise ValueError(f"{method.name} needs {' and '.join(absent)} with its data.")


def check_whole(method: BlockFitter, data: Any) -> None:
    """For a likelihood, which takes its variants as they are."""
    check_data(method, data)
    if isinstance(data, Batch) and data.has("ld") and method.needs.ld == "refused":
        raise ValueError(f"{method.name}'s likelihood assumes independent variants. Clump them, and leave out ld.")


def data_class(method: BlockFitter | type[BlockFitter]) -> Any:
    return method.needs.data or Pairs


def _annotations(methods: Sequence[BlockFitter]) -> list[str]:
    return [name for method in methods for name in (*method.needs.columns, *method.needs.optional_columns)]


class _Run:
    """One method's answers as its blocks come in."""

    def __init__(self, method: BlockFitter, job: Job, ordered: bool) -> None:
        self.method, self.job, self.ordered = method, job, ordered
        self.counts: list[Part] = []
        self.fits: list[Part] = []
        self.variants: list[PerVariant] = []
        self.chains: dict[int, Columns] = {}

    def add(self, block: Block) -> None:
        method, job, data, n = self.method, self.job, self.job.data, block["n_snps"]
        status = flag(Status.TOO_FEW_VARIANTS, n < method.min_snps(data), torch.zeros_like(n, dtype=torch.int8))
        for name in method.needs.columns if "mask" in block else ():  # packing has filled in the unused variants
            if name in block:
                status = flag(Status.INCOMPLETE_VARIANTS, block[name].isnan().flatten(1).any(1), status)
        status = method.screen(block, job, status)
        self.counts.append(_part(block, {"n_snps": n, "n_dropped": block["n_dropped"], "status": status}, data))
        fitted = block if method.runs.closed_form or not status.any() else block.select((status == 0).nonzero()[:, 0])
        if self.fits and not fitted.index.numel():  # but even with nothing to fit, the result has every column
            return
        fit = method.fit_block(fitted, job)
        if is_corrected(fitted) and any("estimate" in columns for columns in fit.terms.values()):
            fit = with_correction_error(fit, fitted)
        self.terms, self.details = {term: list(columns) for term, columns in fit.terms.items()}, list(fit.details)
        self.fits.append(_part(fitted, _named(fit), data))
        self.chains |= {i: {k: as_output(k, v, data) for k, v in own.items()} for i, own in fit.chains.items()}
        if fit.variants and not job.brief:
            self.variants.append(_per_variant(fitted, fit.variants, data))

    def result(self, given: Mapping[str, bool]) -> Result:
        method, job, data = self.method, self.job, self.job.data
        found, columns = (_assemble(parts, data, self.ordered) for parts in (self.counts, self.fits))
        n, dropped = found["n_snps"], found["n_dropped"]
        if "left out" in columns:
            unused = columns["left out"].masked_fill(found["status"] != 0, 0)
            n, dropped = n - unused, dropped + unused
        if data.rows is not None:
            dropped = dropped + data.rows.dropped.to(data.device).view(data.batch_shape)
        shows = method.shows
        terms = {
            term: _with_status({name: columns[f"{term}/{name}"] for name in names}, found["status"], shows.answer)
            for term, names in self.terms.items()
        }
        return method.result_type(
            method.name,
            data,
            n,
            dropped,
            terms,
            details={name: columns[name] for name in self.details},
            per_variant=_join(self.variants) if self.variants else None,
            shows=replace(shows, codes={**shows.codes, "corrected": CORRECTED}) if data.has("shrinkage") else shows,
            settings={**method.options, "seed": job.seed, "device": str(job.plan.device), **given},
            notes=method.describe,
            chains=self.chains,
        )


def packed_blocks(
    data: Batch, plan: Plan, footprint: int, least_width: int, breadth: int = 1, annotations: Sequence[str] = ()
) -> Iterator[Block]:
    """Packed blocks of pairs with similar numbers of usable variants."""
    budget = plan.memory // 2 // breadth  # a block is held in several forms while its replicates run
    for raw in data.blocks(budget, footprint, True, annotations):
        flat = raw.clean(plan.device).flatten()
        if len(flat.index) == 0:
            yield flat.pack(least_width)
        for rows, width in size_groups(flat["n_snps"], budget, footprint, flat.power):
            yield flat.select(rows).pack(max(width, least_width))


def _blocks(methods: Sequence[BlockFitter], data: Batch, plan: Plan) -> Iterator[Block]:
    if methods[0].runs.closed_form:
        return (raw.clean(plan.device) for raw in data.blocks(plan.stream, 1, data.has("ld"), _annotations(methods)))
    sizes = [(method.footprint, method.min_snps(data), method.breadth(data)) for method in methods]
    footprint, least_width, breadth = map(max, zip(*sizes, strict=True))
    return packed_blocks(data, plan, footprint, least_width, breadth, _annotations(methods))


def _named(fit: Fit) -> Columns:
    rows = {f"{term}/{name}": value for term, columns in fit.terms.items() for name, value in columns.items()}
    return rows | fit.details | ({} if fit.left_out is None else {"left out": fit.left_out})


def as_output(name: str, value: Tensor, data: Batch) -> Tensor:
    """Outputs take the inputs' device and precision, but float32 could not hold a small p-value."""
    narrow = value.is_floating_point() and "pvalue" not in name and not name.endswith("log10_p")
    return value.to(data.device, data.dtype if narrow else None)


def _part(block: Block, columns: Columns, data: Batch) -> Part:
    shape, device, dtype, whole = block.index.shape, data.device, data.dtype, {}
    for name, value in columns.items():
        value = value if value.device == device and dtype == torch.float64 else as_output(name, value, data)
        whole[name] = value if value.shape == shape else value.expand((*shape, *value.shape[len(shape) :]))
    return Part(block.index.to(device), whole)


def _assemble(parts: list[Part], data: Batch, ordered: bool) -> Columns:
    """Whole columns, shaped like the batch. Pairs that no part holds are NaN, or -1 for a code or count."""
    if ordered:
        return {name: values.contiguous() for name, values in parts[0].columns.items()}
    total, whole = data.batch_shape.numel(), {}
    index = torch.cat([part.index.flatten() for part in parts])
    in_order = len(index) == total and bool((index[1:] > index[:-1]).all())
    for name in list(parts[0].columns):
        flat = [part.columns.pop(name)[None].flatten(0, part.index.ndim) for part in parts]
        values = torch.cat(flat) if len(parts) > 1 else flat[0].contiguous()
        if not in_order:
            values = values.new_full((total, *values.shape[1:]), no_answer(values)).index_copy(0, index, values)
        whole[name] = values.view((*data.batch_shape, *values.shape[1:]))
    return whole


def _with_status(columns: Columns, screened: Tensor, answer: str) -> Columns:
    """Give a term its final status. A pair that was screened out has no numbers."""
    refused = screened != 0
    status = torch.where(refused, screened, columns.pop("status", screened))
    if answer in columns:
        status = flag(Status.NUMERICAL_FAILURE, ~columns[answer].isfinite(), status)
    return blank(columns, refused) | {"status": status}


def _per_variant(block: Block, columns: Columns, data: Batch) -> PerVariant:
    mask = block["mask"]
    pair, slot = block.index[:, None].expand_as(mask)[mask], block["slot"][mask]
    values = {name: as_output(name, value[mask], data) for name, value in columns.items()}
    return PerVariant(pair.to(data.device), slot.to(data.device), values)


def _join(parts: list[PerVariant]) -> PerVariant:
    values = {name: torch.cat([part.values[name] for part in parts]) for name in parts[0].values}
    return PerVariant(torch.cat([part.pair for part in parts]), torch.cat([part.slot for part in parts]), values)
