"""Planning a scan of GWAS files: which studies an earlier run has already read, and which pieces are still to make."""

import json
import math
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from torchmr.gwas.overlap import LEAST_VARIANTS, TOGETHER
from torchmr.gwas.panel import Panel
from torchmr.gwas.reading import Record, new_record, recording
from torchmr.io.checksums import file_state
from torchmr.io.folder import DiskShelf
from torchmr.io.genes import read_genes
from torchmr.io.grid import EXPOSURES, OUTCOMES, GridPlan
from torchmr.io.gwas import source
from torchmr.io.gwas.read import has_traits
from torchmr.io.studies import Study
from torchmr.scanning.analysis import Analysis
from torchmr.scanning.runs import ELSEWHERE, Run

MOST_PAIRS = 100_000_000
TYPICAL_VARIANTS = 100
MOST_TOGETHER = 16  # exposure files in a piece
MANY_EXPOSURES = 100  # from here, a pass over their z-scores for overlap is worth sharing among several outcomes
Unit = list[Study]


class Usable(NamedTuple):
    """An earlier run, and the wanted units whose files are still as that run found them."""

    run: Run
    tokens: set[str]


def check_pairs(pairs: int) -> None:
    if pairs > MOST_PAIRS:
        raise ValueError(f"A scan takes up to {MOST_PAIRS:,} pairs, not {pairs:,}. Split the outcomes between folders.")


class FilePlanner:
    """A method of several traits takes all the exposures as one unit, and int2MR takes all the outcomes as one."""

    def __init__(self, analysis: Analysis, exposures: list[Study], outcomes: list[Study]) -> None:
        self.analysis, self.given = analysis, analysis.source
        self.units = {
            EXPOSURES: [exposures] if self.given["joint"] else [[study] for study in exposures],
            OUTCOMES: [outcomes] if self.given["grouped"] else [[study] for study in outcomes],
        }

    def fixed_files(self) -> list[str]:
        panel = Panel.paths_of(self.given["panel"]) if self.given["panel"] else []
        lists = [each for each in (self.given["genes"], *self.given["exclude"]) if each and os.path.isabs(each)]
        return [*map(str, panel), *lists, *_files([Study(**study) for study in self.given["select"]])]

    def files(self) -> list[str]:
        own = (file for units in self.units.values() for unit in units for file in _files(unit))
        return list(dict.fromkeys([*own, *self.fixed_files()]))

    def size(self) -> dict[str, int]:
        """Before files of several traits are expanded."""
        exposures, outcomes = (len(units) for units in self.units.values())
        check_pairs(exposures * outcomes)
        sizes = {"pairs": exposures * outcomes, "pairs_per_part": exposures, "variants": TYPICAL_VARIANTS}
        return sizes | {"background": self.given["background"] + self.given["unpruned"]}

    def preview(self) -> pd.DataFrame:
        """Each file's `role`, `name`, `format` and any `problem`, from its first rows."""

        def checked(role: str, study: Study) -> Record:
            record, side = new_record(role, study), "outcome" if role == "outcome" else "exposure"
            with recording([record], ()):
                record["format"] = str(source.Source(Path(study.file), study.columns, study.trait, side).layout)
            return record

        listed = [(side[:-1], study) for side, units in self.units.items() for unit in units for study in unit]
        own = {study.select: Study(f"{study.name} selection", study.select) for _, study in listed if study.select}
        listed += [("selection", study) for study in [*own.values(), *(Study(**each) for each in self.given["select"])]]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            table = pd.DataFrame(pool.map(lambda each: checked(*each), listed)).rename(columns={"error": "problem"})
        return table.reindex(columns=["role", "name", "format", "problem"])

    def _tokens(self, side: str, run: Run) -> list[str | None]:
        """For each unit, its token in a run that has it with the same files."""
        grid = run.settings["grid"]
        known = {json.dumps(grid["units"][token], sort_keys=True): token for token in grid[side]}
        tokens = [known.get(json.dumps(_specified(unit), sort_keys=True)) for unit in self.units[side]]
        return [
            token if token and all(map(run.has_same, _files(unit))) else None
            for token, unit in zip(tokens, self.units[side], strict=True)
        ]

    def is_run(self, run: Run) -> bool:
        return all(self._tokens(side, run) == run.settings["grid"][side] for side in self.units)

    def plan(self, identity: str, earlier: list[Run], overwrite: bool) -> dict[str, Any]:
        if self.given["panel"]:  # a fault in it is no study's
            Panel.open(self.given["panel"])
        if self.given["genes"]:
            read_genes(self.given["genes"], every_name=True)
        size, tokens, units = self.size(), dict[str, list[str]](), dict[str, Unit]()
        usable = [Usable(run, set()) for run in earlier]
        for side, own in self.units.items():
            found = [self._tokens(side, run) for run in earlier]
            tokens[side] = [
                next(filter(None, (each[place] for each in found)), f"{identity[:12]}-{side[0]}{place}")
                for place in range(len(own))
            ]
            units |= zip(tokens[side], own, strict=True)
            for each, theirs in zip(usable, found, strict=True):
                each.tokens.update(set(tokens[side]).intersection(theirs))
        if earlier and not overwrite:
            self._refuse_losses(earlier[0], units)

        plan = GridPlan([each["name"] for each in self.given["sets"]], tokens[EXPOSURES], tokens[OUTCOMES], {}, {}, {})
        plan.units = {token: _specified(unit) for token, unit in units.items()}
        names = (f"{identity}-{number:09}" for number in range(1, 10**9))
        _plan_exposures(plan, units, usable, names)
        many = (
            self.given["overlap"]
            and len(plan.exposures) >= MANY_EXPOSURES
            and len(Panel.open(self.given["panel"])) >= LEAST_VARIANTS
        )
        _plan_look_ups(plan, units, usable, names, min(TOGETHER, math.ceil(len(plan.outcomes) / 8)) if many else 1)
        if not self.given["grouped"]:
            plan.expanding = _expanding(plan, units, earlier)
        states = {file: file_state(file) for file in self.files()}
        for run in earlier:  # a file that is away for now is still expected
            states |= {file: run.settings["file_states"].get(file) for file, state in states.items() if state is None}
        random = earlier[0].settings["random"] if earlier else f"{identity}-{0:09}"
        stale = {run.settings["id"]: sorted(set(run.settings["grid"]["units"]) - own) for run, own in usable}
        return size | {"grid": asdict(plan), "random": random, "file_states": states, "stale": stale}

    def _refuse_losses(self, run: Run, units: dict[str, Unit]) -> None:
        """A study that gave results is replaced or left out only by overwriting."""
        grid = GridPlan(**run.settings["grid"])
        for side in self.units:
            now = {" + ".join(study.name for study in unit): unit for unit in self.units[side]}
            for token in getattr(grid, side):
                if token in units or not _gave_results(run, token, side):
                    continue
                name = grid.name_of(token)
                if name not in now:
                    raise ValueError(f"{run.path} has results for {name}, which is not among these {side}. {ELSEWHERE}")
                changed = next((file for file in _files(now[name]) if not run.has_same(file)), f"How {name} is read")
                raise ValueError(
                    f"{changed} has changed since the analysis in {run.path} began. Choose another folder, or pass "
                    "--overwrite, which does only the pairs of the changed studies again."
                )


def _gave_results(run: Run, token: str, side: str) -> bool:
    if run.published:
        return token in run.summary["answered"]
    files = {study["file"] for study in run.settings["grid"]["units"][token]}
    read = [record for record in run.records if record["file"] in files and record["role"] == side[:-1]]
    # An overwrite that is under way stands before finished results, even for the files that it has not yet read.
    return (bool(read) or run.settings["overwrite"]) and not any(record["error"] for record in read)


def _files(unit: Unit) -> list[str]:
    return [file for study in unit for file in study.files]


def _specified(unit: Unit) -> list[dict[str, Any]]:
    return [vars(study) for study in unit]


def _by_file(tokens: list[str], units: dict[str, Unit]) -> list[list[str]]:
    """Units that one reading of a file serves stay together."""
    groups: dict[Any, list[str]] = {}
    for token in tokens:
        groups.setdefault(tuple(study.reading for study in units[token]), []).append(token)
    return list(groups.values())


def _plan_exposures(plan: GridPlan, units: dict[str, Unit], earlier: list[Usable], names: Iterator[str]) -> None:
    """In a piece that is kept, a unit that is no longer wanted has an empty token."""
    waiting = dict.fromkeys(plan.exposures)
    for run, usable in earlier:
        for piece, tokens in run.settings["grid"]["exposure_pieces"].items():
            wanted = [token if token in waiting and token in usable else "" for token in tokens]
            if any(wanted) and DiskShelf(run.path).path(EXPOSURES, piece).exists():
                kept = plan.exposure_pieces.get(piece, wanted)  # a later run may have kept only some of its units
                plan.exposure_pieces[piece] = [old or new for old, new in zip(kept, wanted, strict=True)]
                for token in filter(None, wanted):
                    del waiting[token]
    files = _by_file(list(waiting), units)
    together = min(MOST_TOGETHER, math.ceil(len(files) / 32))
    for start in range(0, len(files), max(1, together)):
        plan.exposure_pieces[next(names)] = [token for tokens in files[start : start + together] for token in tokens]


def _plan_look_ups(
    plan: GridPlan, units: dict[str, Unit], earlier: list[Usable], names: Iterator[str], together: int
) -> None:
    """A new piece has the outcomes of `together` files."""
    waiting = {token: set(plan.exposure_pieces) for token in plan.outcomes}
    for run, usable in earlier:
        for piece, contents in run.settings["grid"]["look_ups"].items():
            covered = [name for name in contents["exposure_pieces"] if name in plan.exposure_pieces]
            wanted = [t if t in usable and waiting[t].issuperset(covered) else "" for t in contents["units"]]
            kept = plan.look_ups.get(piece, {"units": wanted, "exposure_pieces": covered})
            if not covered or not any(wanted) or kept["exposure_pieces"] != covered:
                continue
            if DiskShelf(run.path).path(OUTCOMES, piece).exists():
                tokens = [old or new for old, new in zip(kept["units"], wanted, strict=True)]
                plan.look_ups[piece] = {"units": tokens, "exposure_pieces": covered}
                for token in filter(None, wanted):
                    waiting[token] -= set(covered)
    files = _by_file([token for token in plan.outcomes if waiting[token]], units)
    for start in range(0, len(files), together):
        tokens = [token for own in files[start : start + together] for token in own]
        for lacking in dict.fromkeys(frozenset(waiting[token]) for token in tokens):
            pieces = [name for name in plan.exposure_pieces if name in lacking]
            plan.look_ups[next(names)] = {
                "units": [t for t in tokens if waiting[t] == lacking],
                "exposure_pieces": pieces,
            }


def _expanding(plan: GridPlan, units: dict[str, Unit], earlier: list[Run]) -> list[str]:
    """The outcomes that may turn out to be several, and so are read before the pairs are numbered."""
    known: dict[str, bool] = {}
    for run in earlier:
        expanding = set(run.settings["grid"]["expanding"])
        known |= {token: token in expanding for token in run.settings["grid"][OUTCOMES]}

    def expands(token: str) -> bool:
        if token in known:
            return known[token]
        (study,) = units[token]
        return study.trait is None and has_traits(Path(study.file), study.columns, "outcome")

    return list(filter(expands, plan.outcomes))
