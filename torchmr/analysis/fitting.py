"""`fit`, which runs several methods and makes one table."""

import functools
import warnings
from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any

import pandas as pd
import torch

from torchmr import defaults
from torchmr.analysis import correction
from torchmr.data.batch import Batch
from torchmr.data.cohort import Cohort
from torchmr.data.declarations import INSTRUMENTS
from torchmr.data.inputs import Inputs
from torchmr.data.pairs import Pairs
from torchmr.data.result import Result, results_table
from torchmr.engine.driver import check_data, data_class, run
from torchmr.engine.method import Method
from torchmr.io.prepared import Prepared, ld_role
from torchmr.io.tables import as_table
from torchmr.methods.registry import Choice, as_methods, data_kind, default_methods, labelled

Source = Batch | Prepared | pd.DataFrame | str | PathLike[str]
TABLES = (Prepared, pd.DataFrame, str, PathLike)
Choices = Choice | Iterable[Choice]


def fit(
    data: Source | Cohort,
    methods: Choices | None = None,
    *,
    rho: float | None = None,
    p_selection: float | None = None,
    correct_selection: bool = False,
    seed: int = defaults.SEED,
    device: str | torch.device | None = None,
    compile: bool | None = None,
    background: Source | None = None,
    columns: Mapping[str, str | None] | None = None,
    options: Mapping[str, Mapping[str, Any]] | None = None,
) -> pd.DataFrame:
    """Run methods on every pair and return the results table: a row for each pair, method and term.

    Parameters
    ----------
    data : Pairs, GroupedPairs, Traits, Cohort, DataFrame, path, or what `mr.prepare` gives
        A prepared table brings its LD and background. Methods for summary statistics get a cohort's own.
    methods : names or configured modules
        For example `["ivw", mr.PCMR(clusters=3)]`. By default the standard set for the kind of data.
    rho : float, optional
        The correlation of the two studies' errors from sample overlap, 0 for none, in place of the data's own.
    p_selection : float, optional
        The threshold that chose the variants in the exposure's own study, or 1 if they were chosen in other people.
    correct_selection : bool
        Run the methods on `mr.correct_selection` of the data, except those that allow for selection themselves.
    seed, device, compile
        As in a method's own call.
    background : like `data`, optional
        Random variants of the same studies, for the methods that use them.
    columns : optional
        A table's own column for a name, as in {"beta_exposure": "gX", "exposure": "Gene"}.
    options : optional
        The scale of a table's studies, as in {"outcome": {"scale": "log_odds"}}.
    """
    running: dict[str, Any] = {"seed": seed, "device": device, "compile": compile}
    if isinstance(data, TABLES):
        prepared, models, relations = plan_table(
            Prepared.of(data, columns, options, background=background), methods, rho=rho, p_selection=p_selection
        )
        inputs = prepared.inputs(data_kind(models), relations)
        return results_table(fit_each(inputs, labelled(models), correct=correct_selection, **running))

    if columns or options:
        raise TypeError("columns= and options= are for a table or a file.")
    if (rho, p_selection) != (None, None):
        if not isinstance(data, Pairs):
            raise TypeError(f"rho and p_selection are for Pairs, not for {type(data).__name__}.")
        data = data.stating(rho, p_selection)
    linked = isinstance(data, Batch) and data.has("ld")
    models = as_methods(default_methods(type(data), linked=linked) if methods is None else methods)
    if isinstance(data, Cohort) and correct_selection:
        raise TypeError("The correction for selection is for summary statistics. See Cohort.to_pairs.")
    if isinstance(data, Cohort) and models and background is None:
        return results_table(_fit_cohort(data, labelled(models), running))
    data_kind(models)
    if isinstance(data, Cohort):
        raise TypeError("A background goes with summary statistics. See Cohort.to_pairs.")
    check_data(models[0], data)
    backgrounds: dict[str, Any] = {}
    if background is not None:
        is_table = isinstance(background, pd.DataFrame | str | PathLike)
        given = data.like(as_table(background)) if is_table else background  # type: ignore[arg-type]
        backgrounds = dict.fromkeys(("pruned", "unpruned"), given)
    return results_table(
        fit_each(Inputs({INSTRUMENTS: data}, backgrounds), labelled(models), correct=correct_selection, **running)
    )


def plan_table(
    prepared: Prepared, methods: Choices | None, follow_up: Choices = (), scan: bool = False, **relations: Any
) -> tuple[Prepared, list[Method], dict[str, Any]]:
    """The tables that are used; the methods, by default those that suit the table; and how its studies relate."""
    if methods is None:
        methods = table_methods(prepared, scan, **relations)
    models = as_methods(methods)
    every = models + as_methods(follow_up)
    kind = data_kind(models and every)
    return prepared.for_methods([model.needs for model in every]), models, prepared.relations(kind, **relations)


def table_methods(prepared: Prepared, scan: bool = False, **relations: Any) -> list[str]:
    """The default methods for a table."""
    kind = prepared.kind(*(relations.get(name) for name in ("proportion", "traits", "stages")))
    staged = bool(relations.get("stages") or "stages" in prepared.settings.get("relations", ()))
    asked = ld_role(0) in prepared.given or prepared.settings.get("ld_matrix", ld_role(0) in prepared.tables)
    return default_methods(kind, staged=staged, linked=asked, scan=scan)


def check_correctable(models: Iterable[Method]) -> None:
    for model in models:
        if data_class(model) is not Pairs or model.needs.region or model.needs.requires_ld:
            itself = " It allows for selection itself." * bool(model.needs.overlap)
            raise ValueError(f"The correction for selection is not valid for {model.name}.{itself}")


def _fit_cohort(cohort: Cohort, models: Mapping[str, Method], options: dict[str, Any]) -> dict[str, Result]:
    summarised = {label: model for label, model in models.items() if not model.needs.cohort}
    results = fit_each(Inputs({INSTRUMENTS: cohort.to_pairs()}), summarised, **options) if summarised else {}
    with torch.no_grad():
        return {label: results.get(label) or model(cohort, brief=True, **options) for label, model in models.items()}


@torch.no_grad()
def fit_each(
    inputs: Inputs, models: Mapping[str, Method], brief: bool = True, correct: bool = False, **options: Any
) -> dict[str, Result]:
    """Each model's result, by its label, on the data that it needs. Every model is checked before the first is run."""
    data = {label: inputs.data_for(model.needs, label) for label, model in models.items()}
    for label, model in models.items():
        check_data(model, data[label])
    if correct:
        check_correctable(models.values())
        # A threshold that one method was told of is that of the others' instruments too.
        stated = (model.options.get("p_selection") for model in models.values() if model.needs.p is None)
        corrected = functools.cache(functools.partial(correction.correct_selection, p=next(filter(None, stated), None)))
        data |= {label: corrected(data[label]) for label, model in models.items() if not model.needs.uncorrected}
    if inputs.backgrounds and not any(model.needs.background for model in models.values()):
        warnings.warn("None of the chosen methods uses the background.", stacklevel=4)
    results: dict[str, Result] = {}
    for label, model in models.items():
        if label in results:
            continue
        if model.needs.background in inputs.backgrounds:
            results[label] = model(
                data[label], brief=brief, background=inputs.backgrounds[model.needs.background], **options
            )
        elif model.runs.shares_blocks:
            group = {
                name: other
                for name, other in models.items()
                if other.runs.shares_blocks
                and other.runs.closed_form == model.runs.closed_form
                and other.needs.background not in inputs.backgrounds
                and data[name] is data[label]
                and (not data[label].has("shrinkage") or other.needs.uncorrected == model.needs.uncorrected)
                and (not data[label].has("ld") or other.needs.ld == model.needs.ld)
            }
            results |= zip(group, run(list(group.values()), data[label], brief=brief, **options), strict=True)
        else:
            results[label] = model(data[label], brief=brief, **options)
    return {label: results[label] for label in models}
