"""Every method by name."""

from collections.abc import Iterable, Sequence
from typing import Any

from torchmr import defaults
from torchmr.data.batch import Batch
from torchmr.data.cohort import Cohort
from torchmr.data.grouped import GroupedPairs
from torchmr.data.traits import Traits
from torchmr.engine.driver import data_class
from torchmr.engine.method import Method
from torchmr.methods.cause.method import CAUSE
from torchmr.methods.flowmr.method import FlowMR
from torchmr.methods.int2mr.method import Int2MR
from torchmr.methods.lova.method import LOVA
from torchmr.methods.multivariable.regression import MultivariableEgger, MultivariableIVW
from torchmr.methods.pcmr.method import PCMR
from torchmr.methods.regional.coloc import Coloc
from torchmr.methods.regional.coloc_susie import ColocSuSiE
from torchmr.methods.regional.components import PCGMM, PCIVW
from torchmr.methods.regional.smr import SMR
from torchmr.methods.univariable.apss import APSS
from torchmr.methods.univariable.cml import CML
from torchmr.methods.univariable.conditional import Conditional
from torchmr.methods.univariable.conmix import ConMix
from torchmr.methods.univariable.debiased import DebiasedIVW
from torchmr.methods.univariable.egger import Egger
from torchmr.methods.univariable.ivw import IVW
from torchmr.methods.univariable.median import WeightedMedian
from torchmr.methods.univariable.mode import SimpleMode, WeightedMode
from torchmr.methods.univariable.presso import PRESSO
from torchmr.methods.univariable.raps import RAPS
from torchmr.methods.univariable.rivw import RIVW
from torchmr.methods.univariable.two_stage import TwoStage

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
    Conditional,
    RIVW,
    CAUSE,
    APSS,
    PCMR,
    LOVA,
    Int2MR,
    FlowMR,
    MultivariableIVW,
    MultivariableEgger,
    TwoStage,
    Coloc,
    ColocSuSiE,
    SMR,
    PCIVW,
    PCGMM,
)
METHODS = {method.name: method for method in _CLASSES}

Choice = str | Method | type[Method]


def method_class(name: str) -> type[Method]:
    if name.strip().lower() not in METHODS:
        raise ValueError(f"There is no method {name!r}. The methods are: {', '.join(METHODS)}.")
    return METHODS[name.strip().lower()]


def labelled_class(label: str) -> type[Method] | None:
    """The method behind a name in a results table, if it is one that is registered here."""
    return METHODS.get(label.partition("(")[0])


def default_methods(kind: type[Any], *, staged: bool = False, linked: bool = False, scan: bool = False) -> list[str]:
    """What runs when no method is named: for this kind of data, with or without stages and LD, or in a scan."""
    names: Sequence[str] = defaults.SCAN_METHODS if scan else defaults.PAIR_METHODS
    if issubclass(kind, Traits):
        names = defaults.STAGE_METHODS if staged else defaults.TRAIT_METHODS
    elif issubclass(kind, GroupedPairs):
        names = defaults.GROUP_METHODS
    elif issubclass(kind, Cohort):
        names = defaults.COHORT_METHODS
    using_ld = [name for name in names if METHODS[name].needs.ld != "refused"]
    return using_ld if linked and using_ld else list(names)


def labelled(models: Sequence[Method]) -> dict[str, Method]:
    """The models by their names in the table. One method with two sets of options needs two names."""
    named = {}
    for model in models:
        options = model.extra_repr() if any(m.name == model.name and repr(m) != repr(model) for m in models) else ""
        named[f"{model.name}({options})" if options else model.name] = model
    return named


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
    if len({data_class(model) for model in models}) > 1:
        kinds = ", ".join(f"{model.name} takes {data_class(model).__name__}" for model in models)
        raise ValueError(f"These methods take different data, so run them apart: {kinds}.")
    if not issubclass(data_class(models[0]), Batch):
        raise ValueError(f"{models[0].name} needs individual-level data. In Python, give it an mr.Cohort.")
    return data_class(models[0])
