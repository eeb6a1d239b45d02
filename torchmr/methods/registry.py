"""Every method by name, and `fit`, which runs several and makes one table."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from typing import Any

import pandas as pd
import torch

from torchmr.data.batch import Batch
from torchmr.data.cohort import Cohort
from torchmr.data.grouped import GroupedPairs
from torchmr.data.pairs import Pairs
from torchmr.data.result import Result, results_table
from torchmr.data.table import Table
from torchmr.data.traits import Traits
from torchmr.methods.base import Method
from torchmr.methods.cml import CML
from torchmr.methods.conmix import ConMix
from torchmr.methods.debiased import DebiasedIVW
from torchmr.methods.driver import check_data, run
from torchmr.methods.egger import Egger
from torchmr.methods.flowmr.method import FlowMR
from torchmr.methods.int2mr.method import Int2MR
from torchmr.methods.ivw import IVW
from torchmr.methods.lova.method import LOVA
from torchmr.methods.median import WeightedMedian
from torchmr.methods.mode import SimpleMode, WeightedMode
from torchmr.methods.multivariable import MultivariableEgger, MultivariableIVW
from torchmr.methods.pcmr.method import PCMR
from torchmr.methods.presso import PRESSO
from torchmr.methods.raps import RAPS
from torchmr.methods.two_stage import TwoStage

_CLASSES: tuple[type[Method], ...] = (
    IVW,
    Egger,
    WeightedMedian,
    SimpleMode,
    WeightedMode,
    DebiasedIVW,
    RAPS,
    ConMix,
    CML,
    PRESSO,
    PCMR,
    LOVA,
    Int2MR,
    FlowMR,
    MultivariableIVW,
    MultivariableEgger,
    TwoStage,
)
# What runs when no method is named. For pairs, these are TwoSampleMR's five.
STANDARD: dict[type, tuple[str, ...]] = {
    Pairs: ("ivw", "egger", "weighted_median", "simple_mode", "weighted_mode"),
    Traits: ("mv_ivw", "mv_egger"),
    GroupedPairs: ("int2mr",),
    Cohort: ("tsls",),
}
METHODS = {method.name: method for method in _CLASSES}

Choice = str | Method | type[Method]
Source = Batch | pd.DataFrame | str | PathLike[str]


def method_class(name: str) -> type[Method]:
    if name.strip().lower() not in METHODS:
        raise ValueError(f"There is no method {name!r}. The methods are: {', '.join(METHODS)}.")
    return METHODS[name.strip().lower()]


def fit(
    data: Source | Cohort,
    methods: Choice | Iterable[Choice] | None = None,
    *,
    seed: int = 0,
    device: str | torch.device | None = None,
    compile: bool | None = None,
    background: Source | None = None,
) -> pd.DataFrame:
    """Run methods on every pair and return the results table: a row for each pair, method and term.

    Parameters
    ----------
    data : Pairs, GroupedPairs, Traits, Cohort, DataFrame or path
        Methods for summary statistics get a cohort's own.
    methods : names or configured modules
        For example `["ivw", mr.PCMR(clusters=3)]`. By default the standard set for the kind of data.
    seed, device, compile
        As in a method's own call.
    background : like `data`, optional
        Random variants of the same studies, for the methods that use them.
    """
    if methods is None:
        linked = isinstance(data, Batch) and data.has("ld")
        methods = [name for name in STANDARD.get(type(data), STANDARD[Pairs]) if METHODS[name].uses_ld or not linked]
    models = as_methods(methods)
    if isinstance(data, Cohort) and models and background is None:
        return results_table(fit_each(data, labelled(models), seed=seed, device=device, compile=compile))
    batch = loaded(data, data_kind(models).from_table)
    inputs: dict[str, Any] = {} if background is None else {"background": loaded(background, batch.like)}
    return results_table(fit_each(batch, labelled(models), seed=seed, device=device, compile=compile, **inputs))


def labelled(models: Sequence[Method]) -> dict[str, Method]:
    """The models by their names in the table. One method with two sets of options needs two names."""
    named = {}
    for model in models:
        options = model.extra_repr() if any(m.name == model.name and repr(m) != repr(model) for m in models) else ""
        named[f"{model.name}({options})" if options else model.name] = model
    return named


def fit_each(
    data: Batch | Cohort, models: Mapping[str, Method], brief: bool = True, **arguments: Any
) -> dict[str, Result]:
    """Each model's result, by its label. Every model is checked before the first is run."""
    every_takes = all(model.takes_cohort for model in models.values())
    summarised = data.to_pairs() if isinstance(data, Cohort) and not every_takes else data

    def data_for(model: Method) -> Batch | Cohort:
        return data if model.takes_cohort else summarised

    for model in models.values():
        check_data(model, data_for(model))
    optional = {name for method in METHODS.values() for name in method.inputs} & set(arguments)
    for name in optional - {name for model in models.values() for name in model.inputs}:
        warnings.warn(f"None of the chosen methods uses the {name}.", stacklevel=3)
    results: dict[str, Result] = {}
    with torch.no_grad():
        for label, model in models.items():
            given, own = {k: v for k, v in arguments.items() if k not in optional or k in model.inputs}, data_for(model)
            if model.shares_blocks and isinstance(own, Batch) and label not in results:
                group = {k: m for k, m in models.items() if m.shares_blocks and m.broadcasts == model.broadcasts}
                results |= zip(group, run(list(group.values()), own, brief=brief, **given), strict=True)
            elif label not in results:
                results[label] = model(own, brief=brief, **given)
    return {label: results[label] for label in models}


def as_methods(methods: Choice | Iterable[Choice]) -> list[Method]:
    return [_as_method(choice) for choice in ([methods] if isinstance(methods, str | Method | type) else methods)]


def _as_method(choice: Choice) -> Method:
    if isinstance(choice, str):
        return method_class(choice)()
    model = choice() if isinstance(choice, type) else choice
    if not isinstance(model, Method):
        raise TypeError(f"A method is a name or a torchmr module, not {choice!r}.")
    return model


def data_kind(models: Sequence[Method]) -> type[Batch]:
    """The kind of data that all the models take."""
    if not models:
        raise ValueError(f"Name at least one method: {', '.join(METHODS)}.")
    if len({model.accepts for model in models}) > 1:
        kinds = ", ".join(f"{model.name} takes {model.accepts.__name__}" for model in models)
        raise ValueError(f"These methods take different data, so run them apart: {kinds}.")
    if not issubclass(models[0].accepts, Batch):
        raise ValueError(f"{models[0].name} needs individual-level data. In Python, give it an mr.Cohort.")
    return models[0].accepts


def loaded(source: Any, build: Callable[[Table], Batch]) -> Batch:
    return build(Table.of(source)) if isinstance(source, str | PathLike | pd.DataFrame) else source
