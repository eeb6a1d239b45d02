"""An instrument table with what travels with it: its settings, its LD, its background and any further variant sets."""

import json
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd

from torchmr.data.batch import Batch
from torchmr.data.columns import SCALES
from torchmr.data.declarations import INSTRUMENTS, Needs, Selection
from torchmr.data.grouped import GroupedPairs
from torchmr.data.inputs import Inputs
from torchmr.data.instruments import Instruments
from torchmr.data.long_form import widened
from torchmr.data.naming import SHORT, Columns, standard
from torchmr.data.options import one_of
from torchmr.data.pairs import Pairs
from torchmr.data.summary import counted
from torchmr.data.table import Table, canonical
from torchmr.data.traits import Traits
from torchmr.io.checksums import checksum
from torchmr.io.export import check_destination, replacing, write_table
from torchmr.io.notes import caution
from torchmr.io.relations import build, make_relations
from torchmr.io.tables import File, as_table, read_correlations

log = logging.getLogger("torchmr")


def set_role(place: int) -> str:
    return f"variants_{place + 1}" if place else "table"


def ld_role(place: int) -> str:
    return f"ld_matrix_{place + 1}" if place else "ld_matrix"


def background_role(kind: str) -> str:
    return "background" if kind == "pruned" else f"{kind}_background"


def record_file(table: Path) -> Path:
    return table.with_name(table.name + ".json")


@dataclass(frozen=True)
class Prepared:
    """What `mr.prepare` gives, and `mr.fit` and `mr.scan` take. It unpacks as (instruments, background).

    `tables` holds DataFrames or paths by their role, and `settings` says how they were made.
    """

    tables: dict[str, Any]
    settings: dict[str, Any] = field(default_factory=dict)
    given: tuple[str, ...] = ()  # the roles that the caller named, and that did not just come with the table
    columns: Columns = field(default_factory=dict)  # the tables' own columns, by their standard names
    scales: dict[str, str] = field(default_factory=dict)  # that the caller stated, by study

    @property
    def instruments(self) -> pd.DataFrame:
        return self.tables[set_role(0)]

    @property
    def background(self) -> pd.DataFrame | None:
        return self.tables.get(background_role("pruned"))

    @property
    def ld_matrix(self) -> pd.DataFrame | None:
        return self.tables.get(ld_role(0))

    def __iter__(self) -> Iterator[pd.DataFrame | None]:
        return iter((self.instruments, self.background))

    def save(self, path: File, *, overwrite: bool = False, **places: File | None) -> list[Path]:
        """Write the table, its settings as `<path>.json`, and the other tables beside it or at `places` by role."""
        path = Path(path).expanduser()
        files = {role: Path(places.get(role) or path.with_suffix(f".{role}{path.suffix}")) for role in self.tables}
        files[set_role(0)] = path
        for file in files.values():
            check_destination(file, overwrite)
        check_destination(record_file(path), overwrite, (".json",))
        for role, file in files.items():
            self.write(role, file)
        listed = {role: [os.path.relpath(file, path.parent), checksum(file)] for role, file in files.items()}
        with replacing(record_file(path)) as draft:
            draft.write_text(json.dumps(self.settings | {"files": listed}, indent=2) + "\n", encoding="utf-8")
        return list(files.values())

    def write(self, role: str, file: Path) -> None:
        table = self.tables[role]
        write_table(table.rename_axis("snp").reset_index() if role.startswith(ld_role(0)) else table, file)

    @classmethod
    def of(
        cls,
        source: "File | pd.DataFrame | Prepared",
        columns: Columns | None = None,
        options: Mapping[str, Mapping[str, Any]] | None = None,
        **given: Any,
    ) -> "Prepared":
        """A table with whatever `prepare` wrote beside it. Tables that are `given` by role take the place of those."""
        if isinstance(source, pd.DataFrame):
            source = cls({set_role(0): source})
        elif not isinstance(source, Prepared):
            source = cls._load(Path(source).expanduser())
        given = {role: table for role, table in given.items() if table is not None}
        columns = {**source.columns, **(columns or {})}
        scales = dict(source.scales)
        for study, own in (options or {}).items():
            if any(value for option, value in own.items() if option != "scale"):
                raise ValueError(f"Of the options of {study}, an instrument table takes only scale.")
            scales[study] = one_of(f"scale of {study}", own.get("scale"), *SCALES)
        return replace(
            source, tables=source.tables | given, given=(*source.given, *given), columns=columns, scales=scales
        )

    @classmethod
    def _load(cls, path: Path) -> "Prepared":
        text = record_file(path).read_bytes() if record_file(path).is_file() else b""
        try:
            record = json.loads(text) if b'"torchmr"' in text else {}  # there may be none, or another program's
        except ValueError:
            raise ValueError(f"{record_file(path)} is damaged. Prepare the table again, or delete that.") from None
        files = record.get("files") if "torchmr" in record and isinstance(record, dict) else None
        if files and path.is_file() and checksum(path) != files[set_role(0)][1]:
            # Without their LD, what is left of correlated variants would pass for independent.
            linked = ld_role(0) in files and not selection_of(record, 0).independent
            rest = "only its LD matrix is" if linked else "none of its files is"
            caution(f"{path} has changed since it was prepared, so of {record_file(path).name}, {rest} used.")
            files = {ld_role(0): files[ld_role(0)]} if linked else None
            record = {key: record[key] for key in ("panel_size", "ld_matrix") if key in record} | {"files": files}
        if not files:
            return cls({set_role(0): path})
        return cls({role: path.parent / name for role, (name, _) in files.items()} | {set_role(0): path}, record)

    @property
    def sets(self) -> list[str]:
        return [each["name"] for each in self.settings.get("sets", [{"name": INSTRUMENTS}])]

    def kind(self, proportion: Any = None, traits: Any = None, stages: Any = None) -> type[Batch]:
        """The kind of data to make when no method is named."""
        if proportion or (not traits and not stages and "proportion" in self.settings.get("relations", ())):
            return GroupedPairs
        return Traits if traits or stages or self.settings.get("joint") else Pairs

    def relations(self, kind: type[Batch], **given: Any) -> dict[str, Any]:
        """How the studies relate: as given, or else as `prepare` was told."""
        relations, recorded = make_relations(kind, **given), self.settings.get("relations", {})
        if kind is GroupedPairs and "proportion" in recorded:
            relations.setdefault("proportion", recorded["proportion"])
        if kind is Traits and "stages" in recorded and "traits" not in relations:
            relations.setdefault("stages", recorded["stages"])
        return relations

    def for_methods(self, needs: Sequence[Needs]) -> "Prepared":
        """Without the tables that none of the methods uses. The others must be as they were written."""
        roles = {set_role(0), *self.given, *(background_role(each.background) for each in needs if each.background)}
        for each in needs:
            place = self.sets.index(each.variant_set) if each.variant_set in self.sets else 0
            unused = each.ld == "refused" and (selection := self.selection(place)) and selection.independent
            roles |= {set_role(place)} if unused else {set_role(place), ld_role(place)}
        tables = {role: table for role, table in self.tables.items() if role in roles}
        written = {role: found for role, (_, found) in self.settings.get("files", {}).items() if role not in self.given}
        for role in set(written) & set(tables):
            if not tables[role].is_file() or checksum(tables[role]) != written[role]:
                raise ValueError(
                    f"{tables[role]} belongs with the table, but is gone or has changed. Put it back, name it with "
                    f"its own option, or delete {record_file(tables[set_role(0)])} to do without."
                )
        return replace(self, tables=tables)

    def table(self, role: str, kind: type[Batch]) -> Table:
        """One of the tables of variants, in the columns that this kind of data takes."""
        expected = [*SHORT, *(canonical(name) for name in self.columns.values() if name)]
        table = standard(as_table(self.tables[role], expected), self.columns)
        exposures, outcomes = (self.settings.get(f"{side}s", [side]) for side in ("exposure", "outcome"))
        if kind is not Traits and len(exposures) == 1 and "beta_exposure" not in table:
            table = _renamed(table, exposures[0], "exposure")
        table = _with_scales(table, self.scales)
        if kind is Pairs and len(exposures) == 1 and "beta_outcome" not in table and outcomes != ["outcome"]:
            frames = [_one_outcome(table, name) for name in outcomes]
            return Table(pd.concat(frames, ignore_index=True), table.source, lambda row: f"row {row + 1}")
        if kind is Pairs and len(exposures) > 1:
            raise ValueError(
                f"The exposures of {table.source} were selected jointly. To fit each by itself, name the method in "
                "prepare."
            )
        if kind is Traits and self.settings.get("separate_exposures", 0) > 1:
            raise ValueError(
                f"The exposures of {table.source} were selected one by one. To fit them together, name the method in "
                "prepare."
            )
        return table

    def selection(self, place: int) -> Selection | None:
        return selection_of(self.settings, place) if "sets" in self.settings else None

    def correlations(self, place: int) -> pd.DataFrame:
        """An LD matrix, which carries its panel's size if `prepare` made it."""
        source = self.tables[ld_role(place)]
        matrix, written = read_correlations(source), self.settings.get("files", {}).get(ld_role(place))
        recorded = written and "panel_size" in self.settings and not isinstance(source, pd.DataFrame)
        if recorded and checksum(Path(source).expanduser()) == written[1]:
            matrix.attrs["panel_size"] = self.settings["panel_size"]
        return matrix

    def inputs(self, kind: type[Batch], relations: Mapping[str, Any], tidy: dict[str, Any] | None = None) -> Inputs:
        """The batches. A `tidy` dictionary is given each table's checked rows, by its role, for storing."""
        inputs = Inputs({})

        def read(role: str, make: Callable[[Table], Batch]) -> Batch:
            table = self.table(role, kind)
            batch = make(table)
            for reason, count in batch.rows.reasons.items() if batch.rows and tidy is None else ():
                log.info("%s: left out %s: %s.", table.source, counted(count, "row"), reason)
            if tidy is not None:
                tidy[role] = _tidy(table, batch)
            return batch

        for place, name in enumerate(self.sets):
            if set_role(place) in self.tables:
                inputs.sets[name] = read(set_role(place), lambda table: build(kind, relations, table))
                inputs.sets[name].selection = self.selection(place)
            if ld_role(place) in self.tables:
                with_ld = inputs.sets[name].with_ld(self.correlations(place))
                (inputs.sets if ld_role(place) in self.given else inputs.linked)[name] = with_ld
        for background_kind in ("pruned", "unpruned"):
            if (role := background_role(background_kind)) in self.tables:
                given = self.tables[role]
                inputs.backgrounds[background_kind] = (
                    given if isinstance(given, Batch) else read(role, inputs.main.like)
                )
        return inputs


def _tidy(table: Table, batch: Batch) -> pd.DataFrame:
    if isinstance(batch, Traits):
        table = widened(table, batch.names)
    rows = Instruments(table, list(batch.sources), len(batch.studies) if isinstance(batch, GroupedPairs) else 1).tidy()
    for place, side in enumerate(("exposure", "outcome"), start=1):
        rows.insert(place, side, pd.Series(pd.Categorical(batch.pair_names(side)).take(rows["pair"].to_numpy())))
    return rows


def selection_of(settings: Mapping[str, Any], place: int) -> Selection:
    """How one of the pipeline's variant sets was chosen."""
    variant_set = settings["sets"][place]
    if variant_set["region"]:
        return Selection("region")
    if settings["panel"] is None:
        return Selection("given", variant_set["p"])
    if variant_set.get("eta"):
        return Selection("rerandomised", variant_set["p"], settings["r2"], settings["kb"], variant_set["eta"])
    return Selection("separate" if settings["select"] else "exposure", variant_set["p"], settings["r2"], settings["kb"])


def _with_scales(table: Table, scales: Mapping[str, str]) -> Table:
    if not scales:
        return table
    table.require(canonical(f"beta_{study}") for study in scales if study != "outcome")
    stated = {canonical(f"scale_{study}"): scale for study, scale in scales.items()}
    other = Table(
        table.frame.loc[:, [name not in stated for name in table.names]].assign(**stated), table.source, table.locate
    )
    other.is_standard = table.is_standard
    return other


def _renamed(table: Table, study: str, side: str) -> Table:
    kinds = ("beta", "se", "eaf", "n", "scale")
    names = {canonical(f"{kind}_{study}"): f"{kind}_{side}" for kind in kinds}
    columns = [names.get(name, own) for name, own in zip(table.names, table.frame.columns, strict=True)]
    return Table(table.frame.set_axis(columns, axis=1), table.source, table.locate)


def _one_outcome(table: Table, name: str) -> pd.DataFrame:
    """A variant that another outcome lacks still serves this one."""
    frame = _renamed(table, name, "outcome").frame.assign(outcome=name)
    if (overlap := table.first_of([canonical(f"rho_exposure_{name}")])) is not None:
        frame = frame.assign(rho=table.numbers(overlap), rho_se=table.numbers(overlap.replace("rho", "rho_se", 1)))
    return frame.assign(dropped=frame[f"dropped_{name}"]) if f"dropped_{name}" in frame else frame


def read_pairs(path: File, columns: Columns | None = None) -> Pairs:
    """Read an instrument table from a text, Parquet or Excel file, as a [pair, snp] batch.

    `columns` gives the file's own column for a name, as in {"exposure": "Gene"}. docs/inputs.md lists the columns
    and what is left out.
    """
    prepared = Prepared.of(path, columns)
    pairs = Pairs.from_table(prepared.table(set_role(0), Pairs))
    pairs.selection = prepared.selection(0)
    if ld_role(0) in prepared.tables and not (pairs.selection and pairs.selection.independent):
        return pairs.with_ld(prepared.for_methods([Needs()]).correlations(0))
    return pairs
