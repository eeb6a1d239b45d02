"""`prepare`: a scan's preparation for a few studies, in memory."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from torchmr import __version__, defaults
from torchmr.data.batch import Batch
from torchmr.data.grouped import GroupedPairs
from torchmr.data.instruments import NO_VARIANTS
from torchmr.data.pairs import Pairs
from torchmr.data.traits import Traits
from torchmr.gwas.alleles import Policy
from torchmr.gwas.choosing import choose
from torchmr.gwas.context import Context
from torchmr.gwas.harmonise import log_dropped
from torchmr.gwas.looking_up import Finder
from torchmr.gwas.panel import Panel
from torchmr.gwas.reference import PanelSource
from torchmr.gwas.reference import ld_matrix as correlations
from torchmr.gwas.settings import Settings
from torchmr.io.grid import EXPOSURES, OUTCOMES, PLACE, Grid, GridPlan
from torchmr.io.notes import caution
from torchmr.io.pieces import Piece
from torchmr.io.prepared import Prepared, background_role, ld_role, set_role
from torchmr.io.relations import make_relations
from torchmr.io.studies import File, Study, absolute, by_sample
from torchmr.methods.registry import Choice, as_methods, data_kind

log = logging.getLogger("torchmr")


def prepare(
    studies: Mapping[str, File],
    panel: PanelSource | None = None,
    *,
    select: Sequence[File] | Mapping[str, File] | None = None,
    options: Mapping[str, Mapping[str, Any]] | None = None,
    **settings: Any,
) -> Prepared:
    """Select and clump variants, look them up in every study, and harmonise them.

    Parameters
    ----------
    studies
        Files by the name that their columns get, the exposure first: {"exposure": ..., "outcome": ...}. A file of
        several traits gives a pair for each.
    panel : optional
        The reference panel. Without one, the exposure's file must hold instruments that are already chosen.
    select : files, or files by name, optional
        The GWAS to select from, jointly if there are several. By default the first study.
    options : optional
        For each study by name, arguments of `read_gwas` such as `columns`, `trait`, `scale`, `chain` or `cache`.
    methods : optional
        The methods that will be run, so that each gets the variants, LD and background that it needs.
    p, r2, kb, missing, palindromes : optional
        As for `clump` and `harmonise`.
    region : optional
        A cis window, as "CHR:FROM-TO".
    genes, window : optional
        A GTF, GFF3, BED or table of genes. Each exposure then keeps to `window` kb, by default 500, around the gene
        that its name or trait gives, and `proxy_r2` is by default 0.8.
    exclude : optional
        What must not be used: "MHC", regions, variants' ids, or files that list them.
    proxy_r2 : optional
        Stand in for a variant that another study lacks with a proxy of at least this r².
    background : int, optional
        How many random variants of the panel to draw for a background, before they are pruned for LD.
    ld_matrix : bool
        Also give the instruments' signed correlations, as is always done if `r2` or `kb` leaves them correlated.
    rho : float, optional
        The correlation of the studies' errors from sample overlap, 0 for none. By default it is estimated if it can be.
    proportion, stages : optional
        For int2MR and FLOW-MR, so that a fit need not be told again.

    Returns
    -------
    Prepared
        `mr.fit` and `mr.scan` take it whole. Its `instruments` include each candidate that was dropped, with its
        reason, except those in LD with a stronger one.
    """
    own_names = {str(path): name for name, path in studies.items()}
    if not isinstance(select, Mapping):
        select = {own_names.get(str(path), str(path)): path for path in select or ()}
    files, options = {**select, **studies}, options or {}
    if len(studies) < 2:
        raise ValueError("Give the exposure's study, and then one or more others.")
    if unknown := set(options) - set(files):
        raise ValueError(f"options has {unknown.pop()}, which is none of the studies: {', '.join(files)}.")
    if any(str(path) != str(files[name]) for name, path in select.items()):
        raise ValueError("A selection GWAS has the name of another study. Give it its own.")

    def study(name: str) -> Study:
        own = {key: value for key, value in options.get(name, {}).items() if key != "cache"}
        return Study(name, absolute(files[name])).with_defaults(own)

    first, *others = studies
    together = [name for name in others[:-1] if name in select and first in select]
    exposures, outcomes = [first, *together], [name for name in others if name not in together]
    selecting = [] if list(select) == exposures else list(select)
    settings.setdefault("cache", any(own.get("cache") for own in options.values()))
    sides = ([study(name) for name in side] for side in (exposures, outcomes, selecting))
    return prepare_studies(*sides, panel=panel, names_columns=True, **settings)


def prepare_studies(
    exposures: list[Study],
    outcomes: list[Study],
    select: list[Study] | None = None,
    *,
    panel: PanelSource | None,
    names_columns: bool = False,
    methods: Choice | Iterable[Choice] = (),
    p: float | None = None,
    r2: float = defaults.R2,
    kb: float = defaults.KB,
    region: str | None = None,
    genes: File | None = None,
    window: float | None = None,
    exclude: File | Sequence[File] = (),
    missing: Literal["drop", "distance"] = defaults.MISSING,
    palindromes: Policy = defaults.PALINDROMES,
    proxy_r2: float | None = None,
    background: int | None = None,
    ld_matrix: bool = False,
    proportion: Mapping[str, float] | None = None,
    stages: Sequence[float] | None = None,
    rho: float | None = None,
    seed: int = defaults.SEED,
    cache: bool = False,
) -> Prepared:
    """With `names_columns`, even a lone exposure's or outcome's name goes into its columns' names."""
    models = as_methods(methods)
    kind: type[Batch] = Traits if len(exposures) > 1 or stages else GroupedPairs if proportion else Pairs
    kind = data_kind(models) if models else kind
    relations = make_relations(kind, proportion, None, stages, None, rho)
    # Until the methods are known, several outcomes lie side by side, from where either kind of fit can take them.
    joint, grouped = kind is Traits, kind is GroupedPairs or (len(outcomes) > 1 and not models)
    choices: dict[str, Any] = {"p": p, "r2": r2, "kb": kb, "missing": missing, "palindromes": palindromes}
    choices |= {"proxy_r2": proxy_r2, "background": background, "seed": seed, "overlap_stated": rho is not None}
    choices |= {"genes": genes, "window": window, "exclude": exclude}
    choices["select"] = [asdict(study) for study in select or ()]
    needs = [model.needs for model in models]
    settings = Settings.make(needs, panel is not None, joint=joint, grouped=grouped, ld_matrix=ld_matrix, **choices)
    context = Context(settings, panel, cache)
    sides = (
        by_sample([_unnamed(replace(study, region=region), "exposure", joint) for study in exposures]),
        by_sample([_unnamed(study, "outcome", grouped) for study in outcomes]),
    )
    side_by_side = grouped and kind is not GroupedPairs
    grid, inputs = _grid(*sides, context, side_by_side and not joint)

    tables = _tables(grid, context)
    columns = {}  # the studies whose columns take their own names
    if names_columns and not joint and exposures[0].name != "exposure":
        columns["exposure"] = exposures[0].name
    if (names_columns or joint) and not grouped and len(outcomes) == 1 and len(grid.outcomes) == 1:
        columns["outcome"] = outcomes[0].name
    tables = {role: _finished(table, grid, joint, side_by_side, columns) for role, table in tables.items()}
    for place, variant_set in enumerate(settings.sets):
        if rho is not None:
            tables[set_role(place)] = tables[set_role(place)].assign(rho=rho).drop(columns="rho_se", errors="ignore")
        if variant_set["ld"] and context.panel is not None:
            tables[ld_role(place)] = correlations(tables[set_role(place)], context.panel, palindromes, missing)
    main = tables[set_role(0)]
    main.attrs["dropped"] = log_dropped(main[~main["dropped"].isin([NO_VARIANTS])])

    if settings.overlap and rho is None:
        _log_overlap(main)

    record = {
        "torchmr": __version__,
        **asdict(settings),
        "region": region,
        "ld_matrix": ld_matrix,
        "relations": relations,
    }
    record["panel"] = panel.name if isinstance(panel, Panel) else panel and os.fspath(panel)
    record["exposures"] = [columns.get(name, name) for name in grid.exposure_studies]
    record["separate_exposures"] = len(grid.exposures)
    record["outcomes"] = [columns.get(name, name) for name in grid.outcome_entry(0)["studies"]]
    if context.panel is not None:
        files, record["panel_size"] = context.panel.paths, context.panel.people
        inputs += [{"role": "panel", "name": file.name, "file": absolute(file), "sha256": None} for file in files]
    record |= {"dropped": main.attrs["dropped"], "inputs": inputs}
    return Prepared(tables, record)


def _log_overlap(table: pd.DataFrame) -> None:
    found = table.filter(regex="^rho").dropna(how="all").drop_duplicates()
    if found.empty:
        log.info("Only genome-wide files, with such a panel, can show sample overlap. If you know it, state rho.")
    elif len(found) == 1 and "rho" in found:
        log.info("Sample overlap correlates the errors by %.3f (se %.3f).", *found[["rho", "rho_se"]].iloc[0])
    else:
        log.info("Sample overlap is estimated, in the columns whose names begin with rho.")


def _unnamed(study: Study, side: str, together: bool) -> Study:
    """A study that is called only by its role takes the name of its file's trait, if that has one."""
    return replace(study, name="") if study.name == side and not together else study


class _InMemory(dict[str, Piece]):
    def about(self, kind: str, piece: str) -> dict[str, Any]:
        return self[piece].about

    def table(self, kind: str, piece: str) -> pd.DataFrame:
        return self[piece].table if kind in (EXPOSURES, OUTCOMES) else self[piece].extras[kind]


def _grid(
    exposures: list[Study], outcomes: list[Study], context: Context, apart: bool
) -> tuple[Grid, list[dict[str, Any]]]:
    first = [exposures] if context.settings.joint else [[study] for study in exposures]
    second = [outcomes] if context.settings.grouped else [[study] for study in outcomes]
    shelf = _InMemory({EXPOSURES: choose(first, context)})
    entries = shelf[EXPOSURES].about["entries"]
    if all("reason" in entry for entry in entries):
        raise ValueError(f"{entries[0]['reason'].replace('The exposure has no variant with', 'No variant has')}")
    shelf[OUTCOMES] = Finder({EXPOSURES: shelf[EXPOSURES]}, context, apart).look_up(second)
    inputs = [record for piece in shelf.values() for unit in piece.about["inputs"] for record in unit]
    for record in inputs:
        record["name"] = record["name"] or record["role"]
        log.info("%s: %s", record["file"], record["format"])
        if record.get("in_ld"):
            log.info("%d candidates, of which %d are in LD with a stronger one.", record["candidates"], record["in_ld"])

    units = {str(token): [asdict(study) for study in unit] for token, unit in enumerate(first + second)}
    ours, theirs = list(units)[: len(first)], list(units)[len(first) :]
    look_ups = {OUTCOMES: {"units": theirs, "exposure_pieces": [EXPOSURES]}}
    sets = [each["name"] for each in context.settings.sets]
    grid = Grid(GridPlan(sets, ours, theirs, units, {EXPOSURES: ours}, look_ups, theirs), shelf)
    looked_up = shelf[OUTCOMES].about["entries"]
    troubles = [text for entry in looked_up for *_, variant_set, text in entry["troubles"] if variant_set == 0]
    if troubles and len(troubles) == len(looked_up) * sum("reason" not in entry for entry in entries):
        raise ValueError(troubles[0])
    if troubles:
        caution(f"{len(troubles):,} pairs are dropped whole. {troubles[0]}")
    return grid, inputs


def _tables(grid: Grid, context: Context) -> dict[str, pd.DataFrame]:
    """Each variant set's and background's table, in which every pair has a row."""
    pairs = np.arange(len(grid))
    tables = {set_role(place): grid.instruments(pairs, place) for place in range(len(grid.plan.sets))}
    for kind in context.settings.backgrounds:
        assert context.random is not None
        parts = []
        for pair in pairs.tolist():
            rows, effects = grid.background(pair, context.random, kind)
            parts.append(context.random[list(PLACE)].take(rows).assign(pair=pair, **effects))
        tables[background_role(kind)] = pd.concat(parts, ignore_index=True)
    for role, table in tables.items():
        if len(empty := np.setdiff1d(pairs, table["pair"])):
            table = pd.concat([table, pd.DataFrame({"pair": empty, "dropped": NO_VARIANTS})])
            tables[role] = table.sort_values("pair", kind="stable", ignore_index=True)
    return tables


def _finished(
    table: pd.DataFrame, grid: Grid, joint: bool, side_by_side: bool, columns: dict[str, str]
) -> pd.DataFrame:
    """The table with its pairs' names in place of their numbers. Outcomes `side_by_side` are not one trait."""
    outcomes, exposures = np.divmod(table["pair"].to_numpy(), len(grid.exposures))
    table = table.drop(columns=["pair", "exposure", "outcome"], errors="ignore")
    for side, traits, places, together in (
        ("outcome", grid.outcomes, outcomes, side_by_side),
        ("exposure", grid.exposures, exposures, joint),
    ):
        if not together and traits[0].name:
            table.insert(0, side, pd.Index([trait.name for trait in traits]).take(places))
        if side in columns:
            own = [name for name in table.columns if name.endswith(f"_{side}") and not name.startswith("ldsc_")]
            table = table.rename(columns={name: name.removesuffix(side) + columns[side] for name in own})
    return table.astype({name: "string" for name in table if table[name].dtype.kind == "O"})
