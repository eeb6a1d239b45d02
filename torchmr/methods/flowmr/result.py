"""FLOW-MR's result: effects by trait name."""

import itertools

from torch import Tensor

from torchmr.data.result import Result
from torchmr.data.traits import Traits
from torchmr.engine.bayes.result import PosteriorResult
from torchmr.engine.terms import Columns
from torchmr.methods.flowmr.network import Network


class FlowResult(PosteriorResult):
    """`effects` holds the total effects along `edges`. Each method below gives a result with one term."""

    data: Traits

    @property
    def edges(self) -> list[tuple[str, str]]:
        """(exposure, outcome) in the order of `effects` and of the draws."""
        return [(self.data.names[a], self.data.names[b]) for a, b in Network(self.data.stages).edges]

    def direct(self, exposure: str, outcome: str) -> Result:
        return self._row("direct", exposure, outcome)

    def indirect(self, exposure: str, outcome: str) -> Result:
        return self._row("indirect", exposure, outcome)

    def total(self, exposure: str, outcome: str) -> Result:
        return self._row("total", exposure, outcome)

    def path(self, *traits: str) -> Result:
        """The effect along one path, such as `path("child", "adult", "disease")`."""
        if len(traits) < 2:
            raise ValueError("A path needs two or more traits, in time order.")
        network, places = Network(self.data.stages), [self._place(*edge) for edge in itertools.pairwise(traits)]
        term = " ".join(["path", *(f"via {trait}" for trait in traits[1:-1])])
        return self.derive((term, traits[0], traits[-1]), lambda total: network.direct(total)[..., places].prod(-1))

    def proportion_mediated(self, exposure: str, outcome: str, via: str | None = None) -> Result:
        """The indirect effect, or the part of it that passes through `via`, over the total effect.

        A ratio has no posterior mean when the total effect may be 0, so read its median and interval.
        """
        network, place = Network(self.data.stages), self._place(exposure, outcome)
        legs = [] if via is None else [self._place(exposure, via), self._place(via, outcome)]

        def share(total: Tensor) -> Tensor:
            part = total[..., legs].prod(-1) if legs else (total - network.direct(total))[..., place]
            return part / total[..., place]

        term = "proportion_mediated" + ("" if via is None else f" via {via}")
        return self.derive((term, exposure, outcome), share, median=True)

    def _row(self, term: str, exposure: str, outcome: str) -> Result:
        self._place(exposure, outcome)
        return self[term, exposure, outcome]

    def _place(self, exposure: str, outcome: str) -> int:
        for name in (exposure, outcome):
            if name not in self.data.names:
                raise ValueError(f"There is no trait {name!r}. The traits are: {', '.join(self.data.names)}.")
        if (exposure, outcome) not in self.edges:
            raise ValueError(f"{exposure} cannot affect {outcome}, which is not of a later stage.")
        return self.edges.index((exposure, outcome))

    def _drawn_effects(self, draws: Columns) -> Tensor:
        return draws["total"]

    def _axes(self) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
        dims = {name: ["edge"] for name in ("direct", "total")}
        dims |= {name: ["trait"] for name in ("spike_sd", "slab_sd", "slab_share")}
        return dims, {"edge": [" -> ".join(edge) for edge in self.edges], "trait": list(self.data.names)}
