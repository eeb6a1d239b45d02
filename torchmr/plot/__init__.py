"""Pictures of results. Each takes `ax=` and returns the axes. docs/pictures.md lists them.

Most take a result, a list of results, a results table (with `data=`) or a results folder. Where that holds several
pairs, `pair=` is a position or (exposure, outcome).
"""

from torchmr.plot._bayes import groups, paths, traces
from torchmr.plot._ldsc import correlations
from torchmr.plot._mixtures import bootstrap, clusters, direct_effects, valid_set
from torchmr.plot._pair import forest, funnel, leave_one_out, scatter
from torchmr.plot._region import manhattan, region, trait_against_trait
from torchmr.plot._scan import heat_map, volcano
from torchmr.plot._sensitivity import sensitivity

__all__ = [
    "bootstrap",
    "clusters",
    "correlations",
    "direct_effects",
    "forest",
    "funnel",
    "groups",
    "heat_map",
    "leave_one_out",
    "manhattan",
    "paths",
    "region",
    "scatter",
    "sensitivity",
    "traces",
    "trait_against_trait",
    "valid_set",
    "volcano",
]
