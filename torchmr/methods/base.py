"""What a method has to supply. Batching, masks, devices, statuses and results come from `driver`."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from torchmr.data.arrays import eager
from torchmr.data.batch import Batch
from torchmr.data.block import Block
from torchmr.data.pairs import Pairs
from torchmr.data.result import Result
from torchmr.data.status import Status, flag
from torchmr.data.summary import Row
from torchmr.data.weights import weighted
from torchmr.inference.draws import Draws
from torchmr.inference.execution import Plan
from torchmr.inference.tails import Z_95, normal_log_p, t_95, t_log_p

Columns = dict[str, Tensor]


@dataclass(frozen=True)
class Fit:
    """A method's output for one block. Every tensor starts with the block's pair axes."""

    terms: Mapping[Any, Columns]  # the rows of the results table, the main term first
    details: Columns = field(default_factory=dict)  # per pair, and not in the table
    variants: Columns = field(default_factory=dict)  # [pair, snp, ...]
    chains: Mapping[int, Columns] = field(default_factory=dict)  # posterior draws, by flat position in the batch
    left_out: Tensor | None = None  # how many usable variants the method itself could not use


@dataclass(frozen=True)
class Job:
    """What stays the same for all the blocks of a call."""

    plan: Plan
    seed: int
    data: Batch  # for its names; the numbers come in blocks
    brief: bool = False
    shared: Any = None  # from `Method.prepare`
    together: tuple["Method", ...] = ()  # the methods that get the same blocks
    known: dict[str, Any] = field(default_factory=dict)  # what they have computed for the current one

    def once(self, name: str, compute: Callable[[], Any]) -> Any:
        """Work on the current block that the methods running together would each repeat."""
        if name not in self.known:
            self.known[name] = compute()
        return self.known[name]

    def draws(self, block: Block) -> Draws:
        """Random numbers for each pair of a packed block.

        They are keyed on which variants' effects agree in sign. That tells pairs apart, yet is untouched by
        allele coding, units, precision and the small changes that a gradient check makes.
        """
        effects = block.stacked("beta").detach()
        return Draws.seeded(self.seed, effects[:, 0] * effects[:, -1] > 0)


class Method(nn.Module):
    """An estimator. Options go to the constructor; data and the seed go to the call."""

    name: ClassVar[str]
    accepts: ClassVar[type[Batch]] = Pairs
    inputs: ClassVar[tuple[str, ...]] = ()  # further data that the call takes by keyword
    words: ClassVar[Mapping[str, tuple[str, ...]]] = {}  # for columns that hold codes
    result_type: ClassVar[type[Result]] = Result
    optional_terms: ClassVar[tuple[str, ...]] = ()  # which have a row in the table only where they have an estimate
    takes_cohort: ClassVar[bool] = False
    shares_blocks: ClassVar[bool] = False  # whether `fit` may run it on the same blocks as others of its kind
    uses_ld: bool = False
    # True for a closed form that takes clean blocks as they broadcast, and copes with too few variants.
    # Other methods get packed blocks of the pairs that passed `screen`, and must accept an empty one.
    broadcasts: ClassVar[bool] = False

    # What makes a variant count more for `influence`: its precision, or `block.counts()`. None where no
    # derivative tells what leaving it out would do, as when that changes which other variants are judged valid.
    reweighted_by: ClassVar[Literal["weights", "counts"] | None] = None
    # By kind of device, the variant-fits from which compiling saves more time than it takes.
    compiles_from: ClassVar[Mapping[str, float]] = {}
    paper: ClassVar[str] = ""  # what to cite
    assumes: ClassVar[str] = ""
    _defaults: ClassVar[dict[str, Any]] = {}

    def __init_subclass__(cls) -> None:
        parameters = inspect.signature(cls.__init__).parameters.values()
        cls._defaults = {p.name: p.default for p in parameters if p.default is not p.empty}

    def forward(
        self,
        data: Batch,
        *,
        weights: Any = None,
        seed: int = 0,
        device: str | torch.device | None = None,
        compile: bool | None = None,
        brief: bool = False,
        **inputs: Any,
    ) -> Result:
        """Fit every pair in `data`.

        Parameters
        ----------
        weights : [..., snp], optional
            Each variant's outcome variance is divided by its weight, and 0 leaves it out. See docs/gradients.md.
        seed : int
            Fixes all resampling.
        device : optional
            Where to compute, a block at a time. By default, where the data are. Results are returned there.
        compile : bool, optional
            Whether to use torch.compile. By default it is used for jobs large enough to repay it.
        brief : bool
            Save memory by leaving out per-variant output and posterior draws.
        """
        from torchmr.methods.driver import run

        return run([self], weighted(data, weights), seed, device, compile, brief, inputs)[0]

    def fit_block(self, block: Block, job: Job) -> Fit:
        raise NotImplementedError

    def prepare(self, data: Batch, plan: Plan, **inputs: Any) -> Any:
        """Work done once for the whole call. It reaches each block as `job.shared`."""
        return None

    def screen(self, block: Block, job: Job, status: Tensor) -> Tensor:
        """Add to `status` the method's reasons not to fit a pair."""
        return status

    def min_snps(self, data: Batch) -> int:
        return 1

    @property
    def fits(self) -> int:
        """How many iterative fits a pair takes, which sizes the progress bar and decides on compiling."""
        return 0

    @property
    def footprint(self) -> int:
        """How many numbers a pair holds while its block is fitted, if that exceeds its variants."""
        return 32

    def breadth(self, data: Batch) -> int:
        """How many times the memory of one exposure and one outcome a variant takes."""
        return len(data.sources) - 1

    @staticmethod
    def describe(rows: Mapping[Any, Row]) -> list[str]:
        """Remarks for the printed summary, from one pair's rows."""
        return []

    @property
    def options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._defaults}

    def extra_repr(self) -> str:
        return ", ".join(f"{k}={v!r}" for k, v in self.options.items() if repr(v) != repr(self._defaults[k]))


def p_columns(log_p: Tensor, prefix: str = "") -> Columns:
    return {f"{prefix}pvalue": log_p.exp(), f"{prefix}neg_log10_p": (log_p / math.log(10)).abs()}


def normal_term(estimate: Tensor, se: Tensor, log_p: Tensor | None = None) -> Columns:
    """The standard columns for a normal estimate. `log_p` replaces the Wald test."""
    interval = {"ci_low": estimate - Z_95 * se, "ci_high": estimate + Z_95 * se}
    test = p_columns(normal_log_p(estimate / se) if log_p is None else log_p)
    return {"estimate": estimate, "se": se, **interval, **test}


def t_term(estimate: Tensor, se: Tensor, df: Tensor) -> Columns:
    """The standard columns for an estimate referred to the t distribution."""
    half = t_95(df) * se
    interval = {"ci_low": estimate - half, "ci_high": estimate + half}
    return {"estimate": estimate, "se": se, **interval, **p_columns(t_log_p(estimate / se, df))}


def screen_exposure(block: Block, status: Tensor) -> Tensor:
    return flag(Status.NO_EXPOSURE_EFFECT, (block["beta_exposure"] == 0).all(1), status)


def missing(values: Tensor) -> float:
    """What stands for no answer: NaN, False, or -1 for a code."""
    return math.nan if values.is_floating_point() else False if values.dtype == torch.bool else -1


def blank(columns: Columns, failed: Tensor) -> Columns:
    """The columns without the answers of the pairs that failed."""
    if failed.is_cpu and eager(failed) and not failed.any():  # on a GPU, asking would cost more than it saves
        return dict(columns)
    return {
        name: value.masked_fill(failed.view((*failed.shape, *[1] * (value.ndim - failed.ndim))), missing(value))
        for name, value in columns.items()
    }
