"""A scan of GWAS files. Each exposure is clumped once, and each outcome is read once for all their instruments."""

import errno
import math
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from torchmr.data.grouped import GroupedPairs
from torchmr.data.status import Status
from torchmr.data.traits import Traits
from torchmr.gwas import source as reader
from torchmr.gwas.cache import checksum
from torchmr.gwas.harmonise import Harmoniser
from torchmr.gwas.notes import collecting
from torchmr.gwas.panel import Panel
from torchmr.gwas.prepare import choose, from_exposure
from torchmr.gwas.read import narrowed, parse_region, read_rows
from torchmr.gwas.reference import random_variants
from torchmr.gwas.values import COLUMNS
from torchmr.gwas.variants import completed
from torchmr.gwas.wanted import Wanted
from torchmr.scanning.analysis import Analysis
from torchmr.scanning.folder import part_name
from torchmr.scanning.source import Source, dropped_counts
from torchmr.scanning.store import Piece, about
from torchmr.scanning.studies import SCALES, Study

MOST_PAIRS = 100_000_000
TYPICAL_VARIANTS = 100
PASSING = (errno.ESTALE, errno.ETIMEDOUT, errno.ENOMEM, errno.EMFILE, errno.ENFILE)
Record = dict[str, Any]  # what is known of one input


class Selection(NamedTuple):
    harmoniser: Harmoniser
    wanted: Wanted
    others: dict[str, pd.DataFrame]  # the later exposures of a joint selection
    records: list[list[Record]]  # by exposure


class FileSource(Source):
    """Pair number = outcome × exposures + exposure, and a part is one outcome.

    A method of several traits takes all the exposures as one, and int2MR takes all the outcomes as one.
    """

    def __init__(self, analysis: Analysis, cache: bool = False) -> None:
        super().__init__(analysis)
        self.cache, self.joint, self.grouped = cache, analysis.kind is Traits, analysis.kind is GroupedPairs
        exposures, outcomes = ([Study(**each) for each in self.given[side]] for side in ("exposures", "outcomes"))
        self.exposures = [exposures] if self.joint else [[study] for study in exposures]
        self.outcomes = [outcomes] if self.grouped else [[study] for study in outcomes]
        self.together = min(16, math.ceil(len(self.exposures) / 32))
        self.preparations = math.ceil(len(self.exposures) / self.together)

    @cached_property
    def panel(self) -> Panel:
        return Panel.open(self.given["panel"])

    def files(self) -> list[str]:
        studies = (study.file for unit in self.exposures + self.outcomes for study in unit)
        return list(dict.fromkeys([*studies, *map(str, self.panel.paths)]))

    def size(self) -> dict[str, int]:
        pairs = len(self.exposures) * len(self.outcomes)
        if pairs > MOST_PAIRS:
            raise ValueError(
                f"A scan takes up to {MOST_PAIRS:,} pairs, not {pairs:,}. Split the outcomes between folders."
            )
        sizes = {"pairs": pairs, "pairs_per_part": len(self.exposures), "variants": TYPICAL_VARIANTS}
        return sizes | {"background": self.given["background"]}

    def preview(self) -> pd.DataFrame:
        def checked(role: str, study: Study) -> Record:
            record = _record(role, study)
            with _recording([record], {}):
                record["format"] = str(reader.Source(Path(study.file), study.columns, study.trait).layout)
            return record

        sides = {"exposure": self.exposures, "outcome": self.outcomes}
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            jobs = [
                pool.submit(checked, role, study) for role, units in sides.items() for unit in units for study in unit
            ]
        table = pd.DataFrame([job.result() for job in jobs]).rename(columns={"error": "problem"})
        return table.reindex(columns=["role", "name", "format", "problem"])

    def describe(self, pairs: np.ndarray) -> pd.DataFrame:
        rows, count = [], len(self.exposures)
        parts = {part: about(self.part(part)) for part in np.unique(pairs // count).tolist()}
        for outcome, exposure in map(divmod, pairs.tolist(), [count] * len(pairs)):
            first, second = self._selection.records[exposure], parts[outcome]["inputs"]
            status, reason = None, next((each["error"] for each in first + second if each["error"]), None)
            if reason := reason or parts[outcome]["troubles"].get(str(exposure)):
                status, reason = Status.INPUT_ERROR.label, self.store.without_folders(reason)
            elif _same_study(first, second):
                status = Status.SAME_STUDY.label
            elif not first[0]["candidates"]:
                reason = f"The exposure has no variant with a p up to {self.given['p']:g}."
            names = self._name(self.exposures[exposure]), self._name(self.outcomes[outcome])
            rows.append((*names, _scale(second), status, reason))
        return pd.DataFrame(rows, columns=["exposure", "outcome", "outcome_scale", "status", "reason"])

    def rows(self, pairs: np.ndarray) -> np.ndarray:
        return np.bincount(self._exposure_column.codes, minlength=len(self.exposures))[pairs % len(self.exposures)]

    def background(self, pairs: np.ndarray) -> pd.DataFrame | None:
        if self._random is None:
            return None
        columns = {"pair": pairs.repeat(len(self._random.ours))}
        for side, numbers in zip(("outcome", "exposure"), np.divmod(pairs, len(self.exposures)), strict=True):
            distinct, places = np.unique(numbers, return_inverse=True)
            tables = [pq.read_table(self.store.work / part_name(number, side)) for number in distinct]
            for name in tables[0].column_names:
                columns[name] = np.stack([table[name].to_numpy() for table in tables])[places].ravel()
        return pd.DataFrame(columns, copy=False)

    @staticmethod
    def _name(unit: list[Study]) -> str:
        return unit[0].name if len(unit) == 1 else " + ".join(study.name for study in unit)

    def _read(self, study: Study, record: Record, wanted: Wanted) -> pd.DataFrame:
        path = Path(study.file)
        gwas = read_rows(path, wanted, study.columns, None, study.trait, study.n, study.case_fraction, self.cache)
        found, gwas.attrs = gwas.attrs, {"source": study.name}
        record |= {"format": found["description"], "scale": study.scale or found["scale"]}
        record |= {
            "sha256": found.get("sha256") or checksum(path),
            "study": [study.trait, found["columns"].get("beta")],
        }
        if "trait" in gwas and gwas.pop("trait").nunique() > 1:
            raise ValueError(f"{path} holds several traits. Give each a row and a trait in a manifest.")
        return gwas

    @cached_property
    def _random(self) -> Harmoniser | None:
        """The background's variants, to whose alleles in the panel every study's effects are turned."""
        if not self.given["background"]:
            return None

        def draw() -> Piece:
            return Piece(random_variants(self.panel, self.given["background"], self.analysis.seed), {})

        variants = pd.read_parquet(self.store.once(self.store.work / "random.parquet", draw))
        return Harmoniser(completed(variants.assign(beta=0.0, se=1.0), "", ()), "the panel", "drop")

    def _wanted(self, table: pd.DataFrame, or_p: float | None = None) -> Wanted:
        if self._random is not None:
            return Wanted.rows_of(pd.concat([table, self._random.ours.table]), or_p)
        return Wanted(or_p) if or_p else Wanted.rows_of(table)

    def _keep_background(self, side: str, number: int, studies: dict[str, pd.DataFrame]) -> None:
        if self._random is not None:
            with collecting([]):
                table = self._random(studies)[0]
            effects = table[[f"{kind}_{name}" for name in studies for kind in ("beta", "se")]]
            self.store.write(
                self.store.work / part_name(number, side), Piece(effects.mask(table["dropped"].notna()), {})
            )

    @cached_property
    def _nothing(self) -> pd.DataFrame:
        return completed(pd.DataFrame({"snp": []}), "", ())

    @cached_property
    def _significant(self) -> Wanted:
        return self._wanted(self._nothing, self.given["p"])

    def _exposure_names(self) -> list[str]:
        return [study.name for study in self.exposures[0]] if self.joint else ["exposure"]

    def _prepared(self, index: int) -> Piece:
        numbers = range(len(self.exposures))[index * self.together :][: self.together]
        records = [[_record("exposure", study) for study in self.exposures[number]] for number in numbers]
        tables = {
            (number, place): table[[*COLUMNS, "dropped"]]
            for number, own in zip(numbers, records, strict=True)
            for place, table in enumerate(self._select(number, own))
        }
        panel = [
            {"role": "panel", "name": path.name, "file": str(path), "sha256": checksum(path)}
            for path in (self.panel.paths if index == 0 else ())
        ]
        table = pd.concat(tables, names=["trait", "place"]).reset_index(["trait", "place"])
        return Piece(table, {"inputs": [record for own in records for record in own] + panel})

    def _select(self, number: int, records: list[Record]) -> list[pd.DataFrame]:
        """An exposure's chosen variants, and then those variants in any exposures that are selected with it."""
        unit, names, given = self.exposures[number], self._exposure_names(), self.given
        tables = whole = [self._nothing] * len(unit)
        with _recording(records, self.store.settings["file_states"]):
            read = [self._read(study, own, self._significant) for study, own in zip(unit, records, strict=True)]
            sources = [narrowed(gwas, parse_region(study.region)) for gwas, study in zip(read, unit, strict=True)]
            chosen, linked = choose(sources, self.panel, given["p"], given["r2"], given["kb"], given["missing"])
            records[0] |= {"candidates": len(chosen) + linked, "in_ld": linked}
            # Counted once, since a thin panel can lack thousands, which every pair would otherwise repeat.
            records[0]["dropped"] = dropped_counts(chosen)["dropped"]
            found = [chosen := chosen[chosen["dropped"].isna()].reset_index(drop=True)]
            if self.joint:
                wanted = Wanted.rows_of(chosen)
                found = [completed(self._read(s, own, wanted), "", ()) for s, own in zip(unit, records, strict=True)]
                found[0] = from_exposure(chosen, found[0], names[0])
                for gwas in found:
                    self.panel.check_frequencies(gwas)
            tables = [gwas.assign(eaf=np.nan) if gwas.attrs.get("eaf_inverted") else gwas for gwas in found]
            whole = read
        self._keep_background("exposure", number, dict(zip(names, whole, strict=True)))
        return tables

    @cached_property
    def _selection(self) -> Selection:
        files = [self.prepare(index, wait=True) for index in range(self.preparations)]
        stored = pa.concat_tables([pq.read_table(file) for file in files], promote_options="permissive")
        table, (first, *others) = completed(stored.to_pandas(), "", ()), self._exposure_names()
        own = [table[table["place"] == place].reset_index(drop=True) for place in range(1 + len(others))]
        records = [record for file in files for record in about(file)["inputs"] if record["role"] == "exposure"]
        return Selection(
            Harmoniser(own[0], first, self.given["palindromes"]),
            self._wanted(own[0]),
            dict(zip(others, own[1:], strict=True)),
            [records] if self.joint else [[record] for record in records],
        )

    @cached_property
    def _exposure_column(self) -> Any:
        numbers = self._selection.harmoniser.ours.table["trait"]
        return pd.Categorical.from_codes(numbers, pd.Index([self._name(unit) for unit in self.exposures]))

    def _part(self, index: int) -> Piece:
        unit, (harmoniser, wanted, others, _) = self.outcomes[index], self._selection
        names, records = (
            [study.name if self.grouped else "outcome" for study in unit],
            [_record("outcome", s) for s in unit],
        )
        studies, table, troubles = dict.fromkeys(names, self._nothing), None, dict[int, str]()
        with _recording(records, self.store.settings["file_states"]):
            found = {
                name: self._read(study, own, wanted) for name, study, own in zip(names, unit, records, strict=True)
            }
            for gwas in found.values():
                self.panel.check_frequencies(gwas)
            (table, troubles), studies = harmoniser(others | found), found
        self._keep_background("outcome", index, studies)
        if table is None:
            with collecting([]):
                table = harmoniser(others | studies)[0][:0]
        numbers = table["exposure"].to_numpy()
        table["exposure"] = self._exposure_column[: len(table)]
        table.insert(0, "pair", numbers + index * len(self.exposures))
        table.insert(2, "outcome", pd.Series(self._name(unit), table.index, "category"))
        exposures = pd.unique(numbers).tolist() if troubles else []
        failed = {int(exposures[group]): text for group, text in troubles.items()}
        same = [number for number, own in enumerate(self._selection.records) if _same_study(own, records)]
        for reason, ruled_out in (
            ("the studies cannot be matched", list(failed)),
            ("the outcome is the same study", same),
        ):
            if ruled_out:
                table["dropped"] = (
                    table["dropped"].cat.add_categories([reason]).mask(np.isin(numbers, ruled_out), reason)
                )
        table["scale_outcome"] = pd.Categorical([_scale(records)], pd.Index(SCALES)).repeat(len(table))
        return Piece(table, {"inputs": records, "troubles": failed, **dropped_counts(table)})


def _same_study(first: list[Record], second: list[Record]) -> bool:
    return any(a["sha256"] and a["sha256"] == b["sha256"] and a["study"] == b["study"] for a in first for b in second)


def _scale(records: list[Record]) -> str | None:
    scales = {record["scale"] for record in records}
    return scales.pop() if len(scales) == 1 else None


def _record(role: str, study: Study) -> Record:
    known = {"role": role, "name": study.name, "file": study.file}
    return known | dict.fromkeys(("sha256", "format", "scale", "error")) | {"notes": []}


@contextmanager
def _recording(records: list[Record], states: dict[str, Any]) -> Iterator[None]:
    """Keep cautions and any failure with the inputs. Trouble with the machine stops the run, which can resume."""
    notes: list[str] = []
    try:
        with collecting(notes):
            yield
    except Exception as error:
        unread, cause = next((record for record in records if not record["sha256"]), records[0]), error.__context__
        if isinstance(error, FileNotFoundError):
            if states.get(unread["file"]) and not os.path.exists(unread["file"]):  # a lost mount, say
                raise
        elif (
            isinstance(error, OSError | MemoryError)
            or isinstance(cause, MemoryError)
            or getattr(cause, "errno", 0) in PASSING
        ):
            raise
        unread["error"] = str(error) if isinstance(error, ValueError | OSError) else f"{unread['file']}: {error!r}"
    records[0]["notes"] = list(dict.fromkeys(notes))
