"""What a method has to supply. Batching, masks, devices, statuses and results come from `driver`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import numpy as np
from torch import Tensor

from torchmr.data.batch import Batch
from torchmr.data.block import Block
from torchmr.data.declarations import Needs, Shows
from torchmr.data.labels import Labels
from torchmr.data.result import Result
from torchmr.data.summary import Row
from torchmr.engine.terms import Columns
from torchmr.inference.draws import Draws
from torchmr.inference.execution import Plan


@dataclass(frozen=True)
class Runs:
    """How the driver runs a method.

    Parameters
    ----------
    closed_form : bool
        It takes clean blocks as they broadcast, and copes with too few variants. Other methods get packed blocks of
        the pairs that passed `screen`, and must accept an empty one.
    shares_blocks : bool
        Whether `fit` may run it on the same blocks as others of its kind.
    compiles_from
        By kind of device, the variant-fits from which compiling saves more time than it takes.
    reweighted_by : "weights" or "counts", optional
        What makes a variant count more for `influence`: its precision, or `block.counts()`. None where no derivative
        tells what leaving it out would do, as when that changes which other variants are judged valid.
    """

    closed_form: bool = False
    shares_blocks: bool = False
    compiles_from: Mapping[str, float] = field(default_factory=dict)
    reweighted_by: Literal["weights", "counts"] | None = None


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
    together: tuple["BlockFitter", ...] = ()  # the methods that get the same blocks
    known: dict[str, Any] = field(default_factory=dict)  # what they have computed for the current one

    def once(self, name: str, compute: Callable[[], Any]) -> Any:
        """Work on the current block that the methods running together would each repeat."""
        if name not in self.known:
            self.known[name] = compute()
        return self.known[name]

    def labels(self, name: str, block: Block) -> Labels:
        """The "snp", "chrom", "effect_allele" or "other_allele" of a packed block's variants, as [pair, snp] codes."""
        mask, slots = block["mask"].cpu().numpy(), block["slot"].cpu().numpy()
        pairs, codes = block.index.cpu().numpy()[mask.nonzero()[0]], np.full(mask.shape, -1)
        found = self.data.variant_labels(name, pairs, slots[mask])
        codes[mask] = found.codes
        return Labels(codes, found.names)

    def draws(self, block: Block) -> Draws:
        """Random numbers for each pair of a packed block.

        They are keyed on which variants' effects agree in sign. That tells pairs apart, yet is untouched by
        allele coding, units, precision and the small changes that a gradient check makes.
        """
        effects = block.stacked("beta").detach()
        return Draws.seeded(self.seed, effects[:, 0] * effects[:, -1] > 0)


class BlockFitter:
    """Whatever the driver can run on a batch: a method, or a diagnostic."""

    name: ClassVar[str]
    needs = Needs()
    shows = Shows()
    runs = Runs()
    result_type: ClassVar[type[Result]] = Result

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
        return {}
