"""Which effects exist among the traits, and how total, direct and indirect effects follow from each other."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


@dataclass(frozen=True)
class Network:
    """The free parameters are the total effects along the `edges`. Matrices are [..., outcome, exposure]."""

    stages: tuple[float, ...]

    @property
    def size(self) -> int:
        return len(self.stages)

    @cached_property
    def edges(self) -> list[tuple[int, int]]:
        """(exposure, outcome) wherever the outcome is of a later stage, the last outcome's first."""
        traits = range(self.size)
        return [(a, b) for b in reversed(traits) for a in traits if self.stages[a] < self.stages[b]]

    @cached_property
    def mediated(self) -> list[int]:
        """The edges that pass over a stage. The others have no indirect effect."""
        return [
            place
            for place, (a, b) in enumerate(self.edges)
            if any(self.stages[a] < stage < self.stages[b] for stage in self.stages)
        ]

    @cached_property
    def _places(self) -> dict[torch.device, Tensor]:
        return {}

    def places(self, device: torch.device) -> Tensor:
        if device not in self._places:
            with torch.inference_mode(False):
                self._places[device] = torch.tensor([b * self.size + a for a, b in self.edges], device=device)
        return self._places[device]

    def matrix(self, effects: Tensor) -> Tensor:
        flat = effects.new_zeros(*effects.shape[:-1], self.size**2).index_copy(-1, self.places(effects.device), effects)
        return flat.unflatten(-1, (self.size, self.size))

    def along_edges(self, matrix: Tensor) -> Tensor:
        return matrix.flatten(-2).index_select(-1, self.places(matrix.device))

    def ratios(self, units: Tensor) -> Tensor:
        """From each trait's unit [..., trait], each edge's: its outcome's over its exposure's."""
        return self.along_edges(units[..., :, None] / units[..., None, :])

    def inverse(self, effects: Tensor) -> Tensor:
        """(I + the effects' matrix)⁻¹. For total effects this is I − B, which leaves each trait's own part."""
        identity = torch.eye(self.size, dtype=effects.dtype, device=effects.device)
        return torch.linalg.solve_triangular(self.matrix(effects), identity, upper=False, unitriangular=True)

    def direct(self, total: Tensor) -> Tensor:
        return -self.along_edges(self.inverse(total))

    def total(self, direct: Tensor) -> Tensor:
        return self.along_edges(self.inverse(-direct))

    def quantities(self, total: Tensor) -> Tensor:
        """Every edge's direct effect, then the mediated edges' indirect effects, then their total effects."""
        direct = self.direct(total)
        mediated = torch.tensor(self.mediated, dtype=torch.int64, device=total.device)
        return torch.cat([direct, (total - direct).index_select(-1, mediated), total.index_select(-1, mediated)], -1)
