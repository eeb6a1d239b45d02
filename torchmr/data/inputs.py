"""All the data that some methods need for the same pairs."""

from dataclasses import dataclass, field

from torchmr.data.batch import Batch
from torchmr.data.declarations import Needs, Selection


@dataclass(frozen=True)
class Inputs:
    """Batches by their `Needs.variant_set`, the main one first, and backgrounds by their kind."""

    sets: dict[str, Batch]
    backgrounds: dict[str, Batch] = field(default_factory=dict)
    # The same variants with their LD, where it came with the table and only some of the methods may take it.
    linked: dict[str, Batch] = field(default_factory=dict)

    @property
    def main(self) -> Batch:
        return next(iter(self.sets.values()))

    def data_for(self, needs: Needs) -> Batch:
        name = needs.variant_set
        if name not in self.sets:
            _check_selection(needs, self.main.selection)
            name = next(iter(self.sets))
        if needs.ld != "refused" and name in self.linked:
            return self.linked[name]
        return self.sets[name]


def _check_selection(needs: Needs, selection: Selection | None) -> None:
    """Data that the pipeline did not choose are taken to be what the method asks for."""
    if selection is None or selection.source == "given":
        return
    if needs.region != (selection.source == "region") or needs.p not in (None, selection.p):
        wanted = "a whole region" if needs.region else "instruments" if needs.p is None else f"a p up to {needs.p:g}"
        raise ValueError(f"A method needs {wanted}, and the data were not prepared so. Name the method in prepare.")
