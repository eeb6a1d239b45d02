"""All the data that some methods need for the same pairs."""

from dataclasses import dataclass, field

from torchmr.data.batch import Batch
from torchmr.data.declarations import INSTRUMENTS, Needs, Selection


@dataclass(frozen=True)
class Inputs:
    """Batches by their `Needs.variant_set`, the main one first, and backgrounds by their kind."""

    sets: dict[str, Batch]
    backgrounds: dict[str, Batch] = field(default_factory=dict)
    # The same variants with their LD, where that came with the table. Strictly clumped ones can do without.
    linked: dict[str, Batch] = field(default_factory=dict)

    @property
    def main(self) -> Batch:
        return next(iter(self.sets.values()))

    def data_for(self, needs: Needs, method: str) -> Batch:
        name = needs.variant_set
        if name not in self.sets:
            name = next(iter(self.sets))
            _check_selection(needs, method, self.main.selection, name)
        selection = self.sets[name].selection
        independent = needs.region or (selection is not None and selection.independent)
        if name in self.linked and (needs.ld != "refused" or not independent):
            return self.linked[name]
        return self.sets[name]


def _check_selection(needs: Needs, method: str, selection: Selection | None, variant_set: str) -> None:
    """Data that the pipeline did not choose are taken to be what the method asks for."""
    if selection is None or (selection.source == "given" and selection.p is None):
        return
    if needs.region:
        wanted, suits = "a whole region", selection.source in ("region", "given")
    elif needs.p is None:
        wanted, suits = "instruments at the usual threshold", variant_set.startswith(INSTRUMENTS)
        suits = suits and selection.source != "region"
    else:
        wanted, suits = (
            f"a {'rerandomised ' * bool(needs.eta)}p up to {needs.p:g}",
            selection.source == "given" or (selection.p, selection.eta) == (needs.p, needs.eta),
        )
    if not suits:
        raise ValueError(f"{method} needs {wanted}, and the data were not prepared so. Name the method in prepare.")
