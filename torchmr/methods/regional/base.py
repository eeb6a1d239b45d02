"""What the methods that trust a region's LD share: the check of it, and one pass over the distinct regions."""

from collections.abc import Iterator
from typing import ClassVar

import torch
from torch import Tensor

from torchmr.data.block import Block
from torchmr.data.declarations import Needs, Picture
from torchmr.data.status import Status, flag
from torchmr.data.summary import Row, counted
from torchmr.engine.fitter import Fit, Job
from torchmr.engine.method import Method
from torchmr.engine.regions import Checked, Region, checked, gathered, regions
from torchmr.engine.terms import Columns, screen_exposure

SIZES = ("n_exposure", "n_outcome")
WITH_LD = Needs(region=True, ld="shared", optional_columns=(*SIZES, "pos", "lead_kept"))
PICTURES = (
    Picture(
        "region", "Both traits' associations along the region, coloured by LD with the exposure's lead if it is known."
    ),
    Picture("trait_against_trait", "With one shared causal variant, the same variants lead for both traits."),
)
STANDARD = ("estimate", "se", "ci_low", "ci_high", "pvalue", "neg_log10_p")


class Regional(Method):
    """A subclass fits one `Region` at a time, and names its columns of `numbers` and of `places` of variants."""

    needs = WITH_LD
    numbers: ClassVar[tuple[str, ...]] = ()
    places: ClassVar[tuple[str, ...]] = ()

    def fit_region(self, region: Region, job: Job) -> Columns:
        raise NotImplementedError

    def checked_regions(self, region: Region) -> Iterator[Checked]:
        return checked(region)

    def screen(self, block: Block, job: Job, status: Tensor) -> Tensor:
        return screen_exposure(block, status)

    def rows(self, block: Block, job: Job, shape: tuple[int, ...] = ()) -> tuple[Columns, Columns]:
        """The method's own columns, each with this `shape` for a pair, and those of the check."""
        own, checks = [], []
        for whole in regions(block, job):
            for region, found in self.checked_regions(whole):
                checks.append((region.rows, found))
                if len((region := region.with_pairs(found["status"] == 0)).rows):
                    own.append((region.rows, self.fit_region(region, job)))
        number, place, code = (
            block.index.new_empty(0, dtype=kind) for kind in (torch.float64, torch.int64, torch.int8)
        )
        kinds = dict.fromkeys(self.numbers, number) | dict.fromkeys(self.places, place) | {"status": code}
        columns = gathered(block, own, {name: empty.new_empty(0, *shape) for name, empty in kinds.items()})
        blank = {"misfit_exposure": number, "misfit_outcome": number, "n_reversed": place, "reversed_snp": place}
        found = gathered(block, checks, blank | {"status": code, "poor": code})
        refused = found.pop("status").view(-1, *[1] * len(shape))
        poor = (found.pop("poor") > 0).view_as(refused)
        columns["status"] = flag(Status.LD_MISMATCH, poor, torch.where(refused != 0, refused, columns["status"]))
        return columns, found

    def fit_block(self, block: Block, job: Job) -> Fit:
        columns, found = self.rows(block, job)
        return Fit({"causal": columns | found}, left_out=found["n_reversed"])


def describe_check(row: Row) -> list[str]:
    if not row["n_reversed"] > 0:
        return []
    lost = counted(int(row["n_reversed"]), "variant")
    return [f"left out {lost} whose sign contradicts the LD, first {row['reversed_snp']}."]
