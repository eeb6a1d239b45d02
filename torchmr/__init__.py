"""Mendelian randomization in PyTorch: batched, differentiable, on CPU or GPU."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from torchmr import plot as plot
    from torchmr import simulate as simulate
    from torchmr.data.cohort import Cohort as Cohort
    from torchmr.data.collate import collate as collate
    from torchmr.data.correlation import overlap_correlation as overlap_correlation
    from torchmr.data.grouped import GroupedPairs as GroupedPairs
    from torchmr.data.pairs import Pairs as Pairs
    from torchmr.data.pairs import read_pairs as read_pairs
    from torchmr.data.result import Result as Result
    from torchmr.data.status import Status as Status
    from torchmr.data.table import TableError as TableError
    from torchmr.data.traits import Traits as Traits
    from torchmr.enrichment.analysis import enrich as enrich
    from torchmr.gwas.clump import clump as clump
    from torchmr.gwas.harmonise import harmonise as harmonise
    from torchmr.gwas.prepare import prepare as prepare
    from torchmr.gwas.read import read_gwas as read_gwas
    from torchmr.gwas.reference import ld_matrix as ld_matrix
    from torchmr.methods import diagnostics as diagnostics
    from torchmr.methods.base import Method as Method
    from torchmr.methods.cml import CML as CML
    from torchmr.methods.conmix import ConMix as ConMix
    from torchmr.methods.debiased import DebiasedIVW as DebiasedIVW
    from torchmr.methods.egger import Egger as Egger
    from torchmr.methods.flowmr.method import FlowMR as FlowMR
    from torchmr.methods.influence import influence as influence
    from torchmr.methods.int2mr.method import Int2MR as Int2MR
    from torchmr.methods.ivw import IVW as IVW
    from torchmr.methods.lova.method import LOVA as LOVA
    from torchmr.methods.median import WeightedMedian as WeightedMedian
    from torchmr.methods.mode import SimpleMode as SimpleMode
    from torchmr.methods.mode import WeightedMode as WeightedMode
    from torchmr.methods.multivariable import MultivariableEgger as MultivariableEgger
    from torchmr.methods.multivariable import MultivariableIVW as MultivariableIVW
    from torchmr.methods.pcmr.method import PCMR as PCMR
    from torchmr.methods.presso import PRESSO as PRESSO
    from torchmr.methods.raps import RAPS as RAPS
    from torchmr.methods.registry import METHODS as METHODS
    from torchmr.methods.registry import fit as fit
    from torchmr.methods.sensitivity.analysis import Sensitivity as Sensitivity
    from torchmr.methods.two_stage import TwoStage as TwoStage
    from torchmr.report.page import write_report as write_report
    from torchmr.scanning.api import merge_scan as merge_scan
    from torchmr.scanning.api import scan as scan
    from torchmr.scanning.folder import open_results as open_results

# Names load on first use, so that `torchmr --help` does not wait for torch.
_HOMES = {
    "data.correlation": ("overlap_correlation",),
    "data.cohort": ("Cohort",),
    "methods.sensitivity.analysis": ("Sensitivity",),
    "gwas.read": ("read_gwas",),
    "gwas.clump": ("clump",),
    "gwas.harmonise": ("harmonise",),
    "gwas.prepare": ("prepare",),
    "gwas.reference": ("ld_matrix",),
    "scanning.api": ("scan", "merge_scan"),
    "scanning.folder": ("open_results",),
    "data.collate": ("collate",),
    "methods.influence": ("influence",),
    "enrichment.analysis": ("enrich",),
    "report.page": ("write_report",),
    "data.grouped": ("GroupedPairs",),
    "data.traits": ("Traits",),
    "data.pairs": ("Pairs", "read_pairs"),
    "data.result": ("Result",),
    "data.status": ("Status",),
    "data.table": ("TableError",),
    "methods.base": ("Method",),
    "methods.registry": (
        "METHODS",
        "fit",
        "IVW",
        "PCMR",
        "Int2MR",
        "FlowMR",
        "LOVA",
        "TwoStage",
        "WeightedMedian",
        "Egger",
        "SimpleMode",
        "WeightedMode",
        "DebiasedIVW",
        "RAPS",
        "ConMix",
        "CML",
        "PRESSO",
        "MultivariableIVW",
        "MultivariableEgger",
    ),
}
_MODULES = {"plot": "torchmr.plot", "simulate": "torchmr.simulate", "diagnostics": "torchmr.methods.diagnostics"}
__all__ = ["diagnostics", "plot", "simulate"]
__all__ += [name for names in _HOMES.values() for name in names]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(_MODULES[name])
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"torchmr.{home}"), name)
    raise AttributeError(f"module 'torchmr' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
