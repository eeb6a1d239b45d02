"""The settings that decide a scan's numbers, in a form that JSON holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torchmr.data.batch import Batch
from torchmr.engine.method import Method
from torchmr.methods.registry import METHODS, data_kind, labelled, method_class

FIT, FOLLOW = "fit", "follow"


@dataclass(frozen=True)
class Analysis:
    methods: list[dict[str, Any]]
    follow_up: list[dict[str, Any]]
    follow_p: float | None
    follow_fdr: float | None
    seed: int
    layout: dict[str, Any]
    source: dict[str, Any]
    correct_selection: bool = False

    @cached_property
    def tiers(self) -> dict[str, dict[str, Method]]:
        first, second = (
            [method_class(each["name"])(**each["options"]) for each in tier] for tier in (self.methods, self.follow_up)
        )
        if repeated := [model.name for model in second if repr(model) in map(repr, first)]:
            raise ValueError(f"{repeated[0]} already runs on every pair, so it cannot be the follow-up too.")
        models = labelled(first + second).items()
        return {tier: {k: m for k, m in models if m in own} for tier, own in ((FIT, first), (FOLLOW, second))}

    @property
    def models(self) -> list[Method]:
        return [model for tier in self.tiers.values() for model in tier.values()]

    @property
    def kind(self) -> type[Batch]:
        return data_kind(self.models)


def described(models: Sequence[Method]) -> list[dict[str, Any]]:
    for model in models:
        if METHODS.get(model.name) is not type(model):
            raise ValueError(f"A scan rebuilds its methods by name, so add {type(model).__name__} to mr.METHODS first.")
    return [{"name": model.name, "options": model.options} for model in models]
