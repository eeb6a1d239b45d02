"""The pipeline's first stage: each exposure's variants, as an exposure piece of `io.grid`."""

import filecmp
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from torchmr.gwas.alleles import match
from torchmr.gwas.context import Context, Stack, describe, describe_failure, stacked
from torchmr.gwas.harmonise import Partners, Reasons
from torchmr.gwas.ld_scores import scores_of
from torchmr.gwas.lookup import IndexedGwas, refuse
from torchmr.gwas.narrowing import allowed, orientable, placed, spans_of
from torchmr.gwas.reading import Member, Reader, Record, new_record
from torchmr.gwas.reference import find_proxies, signed_ld
from torchmr.gwas.regions import from_panel
from torchmr.gwas.rerandomising import loosest_p, passes, with_noise
from torchmr.gwas.selecting import MOST_GIVEN_ROWS, Selected, clump_each, select_jointly
from torchmr.gwas.variants import completed
from torchmr.io.grid import RECORDED, Entry
from torchmr.io.gwas.values import COLUMNS
from torchmr.io.gwas.wanted import Wanted
from torchmr.io.notes import caution
from torchmr.io.pieces import Piece
from torchmr.io.studies import Study

WHERE = "Give --genes, --region CHR:FROM-TO, or a manifest with the column region."
LIGHT = 5000  # rows, up to which a study's are all kept


class Problem(NamedTuple):
    """An exposure, or several that are selected together."""

    members: list[Member]
    sets: list[Selected]
    matrices: dict[str, np.ndarray]
    error: str | None = None  # for one trait of a file whose others can be used


def choose(units: Sequence[Sequence[Study]], context: Context) -> Piece:
    return _Chooser(units, context).piece()


class _Chooser:
    def __init__(self, units: Sequence[Sequence[Study]], context: Context) -> None:
        self.units, self.context, self.settings = units, context, context.settings
        self.reader = Reader(
            [study for unit in units for study in [*unit, *self._selecting(unit)]], context.cache, context.panel
        )
        self.nothing = completed(pd.DataFrame({"snp": []}), "", ())
        self.stacks = {name: Stack() for name in ("variants", "ld", "companions", "backgrounds", "z")}
        self.entries: list[Entry] = []
        self.inverted: dict[tuple[Any, ...], bool] = {}  # whether a file's frequencies are, judged on its first region

        has_region = any(each["region"] for each in self.settings.sets)
        self.spans = spans_of([study for unit in units for study in unit], self.reader, context) if has_region else ()
        limits = [loosest_p(each) for each in self.settings.sets if not each["region"]]
        if context.panel is None and None in limits:
            self.candidates = Wanted(most=MOST_GIVEN_ROWS)
        else:
            self.candidates = Wanted.rows_of(context.sampled, max(filter(None, limits), default=None), self.spans)

    def _selecting(self, unit: Sequence[Study]) -> list[Study]:
        """The studies to select from, unless those are the exposure's own."""
        own = [Study(f"{study.name} selection", study.select) for study in unit if study.select]
        chosen = own or [Study(**each) for each in self.settings.select]
        return [] if len(unit) == len(chosen) == 1 and _same_study(unit[0], chosen[0]) else chosen

    def piece(self) -> Piece:
        records = [
            (
                [new_record("exposure", study) for study in unit],
                [new_record("selection", s) for s in self._selecting(unit)],
            )
            for unit in self.units
        ]
        # Where an exposure selects for itself, the one reading serves for the effects too.
        alone: dict[int, list[Member]] = {}
        for number, (unit, (own, others)) in enumerate(zip(self.units, records, strict=True)):
            if not others and not self.settings.joint:
                alone[number] = []
                with self.context.guard(own):
                    members = placed(self._read(unit, own, self.candidates), self.context)
                    alone[number] = [self._lightened(member) for member in members]
        selected = iter(self._select_each(alone))
        for number, (unit, (own, others)) in enumerate(zip(self.units, records, strict=True)):
            problems, clumped = list[Problem](), [(member, next(selected)) for member in alone.get(number, ())]
            with self.context.guard(others + own):
                problems = self._own_problems(clumped) if number in alone else self._problems(unit, own, others)
            self._add_unit(number, unit, problems, own, others)

        extras, sizes = stacked(self.stacks), [len(table) for table in self.stacks["variants"].tables]
        table = extras.pop("variants").reindex(columns=[*COLUMNS, "dropped", "unsigned", "other_ids", *RECORDED])
        table = table.astype({"unsigned": "string", "other_ids": "string"})
        table = table.reset_index(drop=True).assign(group=np.repeat(np.arange(len(sizes)), sizes))
        if any(each["region"] for each in self.settings.sets):
            table = completed(table, "", ())
        self._add_ld_scores(table)
        self._describe_regions(table)
        whole = np.array([each["region"] for each in self.settings.sets])[table["group"] % len(self.settings.sets)]
        if (proxies := self._proxies([table[~whole]])) is not None:
            extras["proxies"] = proxies
        inputs = [own + others for own, others in records]
        return Piece(table, {"entries": self.entries, "inputs": inputs, "extras": [*extras]}, extras)

    def _lightened(self, member: Member) -> Member:
        """With its candidates, and without the many rows that were read only for its samples or for their noise."""
        gwas, sets, samples = member.gwas, self.settings.sets, self.context.samples(member)
        if self.context.panel is not None and any(each["eta"] for each in sets):
            gwas = with_noise(gwas, self.context.panel, self.settings.palindromes, self.settings.seed)
        if self.context.panel is not None and len(gwas) > LIGHT and not self.spans:
            kept = np.zeros(len(gwas), dtype=bool)
            for each in sets:
                if each["eta"] is None:
                    kept |= gwas["neg_log10_p"].to_numpy() >= -math.log10(each["p"])
                else:
                    kept |= passes(gwas, each["p"], each["eta"])
            gwas = gwas[kept].reset_index(drop=True)
        return allowed(member._replace(gwas=gwas, samples=samples), self.context)

    def _describe_regions(self, table: pd.DataFrame) -> None:
        sets, panel = self.settings.sets, self.context.panel
        for place, kind in enumerate(sets):
            own = table.index[(table["group"] % len(sets) == place) & table["dropped"].isna()]
            if kind["region"] and panel is not None and len(own):
                variants = table.loc[own, [*COLUMNS, "other_ids", "group"]].rename(columns={"group": "trait"})
                found = from_panel(variants.reset_index(drop=True), panel, self.settings.palindromes).set_axis(own)
                for name in found if kind["ld"] else found.columns.drop("unsigned"):
                    table.loc[own, name] = found[name]

    def _add_ld_scores(self, table: pd.DataFrame) -> None:
        """For all the exposures at once, since it may take a pass over the whole panel."""
        panel, scored = self.context.panel, np.array([each["ld_scores"] for each in self.settings.sets])
        if panel is not None and scored.any():
            wanted = np.flatnonzero(scored[table["group"] % len(scored)] & table["dropped"].isna())
            rows, scores = panel.locate(completed(table.take(wanted), "", ()), strict=False), np.ones(len(table))
            scores[wanted[rows >= 0]] = scores_of(panel, rows[rows >= 0])
            table["ld_score"] = np.where(scored[table["group"] % len(scored)], scores, np.nan)

    def _add_unit(
        self, number: int, unit: Sequence[Study], problems: list[Problem], own: list[Record], others: list[Record]
    ) -> None:
        for problem in problems:
            self._add_problem(number, problem)
        if problems:
            first = [problem.sets[0] for problem in problems]
            linked = sum(each.linked for each in first)
            reasons = Counter(reason for each in first for reason in each.table["dropped"].dropna())
            own[0] |= {"candidates": sum(len(each.table) for each in first) + linked, "in_ld": linked}
            own[0]["dropped"] = dict(reasons)
            return
        names = [study.name for study in unit]
        entry = describe_failure(number, names, names if self.settings.joint else ["exposure"], others + own)
        self.entries.append(entry | {"ld": {}})
        for _ in self.settings.sets:
            self.stacks["variants"].add(self.nothing)

    def _select_each(self, alone: dict[int, list[Member]]) -> list[list[Selected | None]]:
        """For each member and variant set, what is clumped. Where that is not how it is chosen, None."""
        members = [(number, member) for number, own in alone.items() for member in own]
        tables, studies = [member.candidates for _, member in members], [number for number, _ in members]
        panel, columns = self.context.panel, list[Sequence[Selected | None]]()
        for each in self.settings.sets:
            if each["region"] or panel is None or not members:
                columns.append([None] * len(members))
            else:
                own = tables
                if self.settings.genes and each["eta"] is None:
                    own = [orientable(table, each["p"], self.settings.palindromes) for table in tables]
                columns.append(clump_each(own, studies, each["p"], each["eta"], panel, self.settings))
        return [list(own) for own in zip(*columns, strict=True)]

    def _own_problems(self, members: list[tuple[Member, list[Selected | None]]]) -> list[Problem]:
        """One trait that cannot be used fails only itself, unless it is the same with all of its file's."""
        problems, errors = [], []
        for member, clumped in members:
            try:
                selected = [each and each.announced(member.gwas.attrs["source"]) for each in clumped]
                selected = self._select([member], None) if self.context.panel is None else selected
                problems.append(self._problem([member], selected, own_rows=True))
            except ValueError as error:
                errors.append(error)
                problems.append(Problem([member], [Selected(self.nothing)] * len(clumped), {}, str(error)))
        if errors and not any(len(problem.sets[0].table) for problem in problems):
            raise errors[0]
        if errors:
            caution(f"{len(errors):,} traits cannot be used. {errors[0]}")
        return problems

    def _read(self, studies: Sequence[Study], records: list[Record], wanted: Wanted) -> list[Member]:
        found = (self.reader.members(study, record, wanted) for study, record in zip(studies, records, strict=True))
        return [member for members in found for member in members]

    def _problems(self, unit: Sequence[Study], own: list[Record], others: list[Record]) -> list[Problem]:
        selecting, joint = self._selecting(unit), self.settings.joint
        sources = self._read(selecting or unit, others or own, self.candidates)
        by_trait = len(sources) > len(selecting) == 1 and not joint
        groups = {source.name: [source] for source in sources} if by_trait else {"": sources}
        if self.settings.genes:
            raise ValueError("A gene's instruments are chosen in its own study, so --genes cannot go with --select.")
        selections = {name: self._select(group, unit[0].region) for name, group in groups.items()}
        tables = [each.table for sets in selections.values() for each in sets if each is not None]
        proxies = [self._proxies(tables)] if joint else []
        members = self._read(unit, own, Wanted.rows_of([*tables, *proxies, *self.context.sampled], None, self.spans))
        if joint:
            return [self._problem(members, selections[""], False)]
        for member in members if by_trait else ():
            if member.name not in selections:
                raise ValueError(f"{selecting[0].file} holds several traits, and none of them is {member.name}.")
        return [self._problem([each], selections[each.name if by_trait else ""], False) for each in members]

    def _select(self, sources: list[Member], region: str | None) -> list[Selected | None]:
        """For each variant set that is not a whole region, which is the exposure's own."""
        tables = [allowed(source, self.context, region).candidates for source in sources]
        panel, sets = self.context.panel, self.settings.sets

        def selected(each: dict[str, Any]) -> Selected:  # only an exposure's own z-scores can be rerandomised
            return Selected(self.nothing) if each["eta"] else select_jointly(tables, each["p"], panel, self.settings)

        return [None if each["region"] else selected(each) for each in sets]

    def _problem(self, members: list[Member], selected: list[Selected | None], own_rows: bool) -> Problem:
        """`own_rows` says that the selected rows are the exposure's own, and have been checked against the panel."""
        first, panel, sets, matrices = members[0], self.context.panel, [], {}
        if len({member.name for member in members}) < len(members):
            raise ValueError("Exposures that are fitted together need names of their own.")
        for kind, each in zip(self.settings.sets, selected, strict=True):
            if each is None:
                table = self._region(first, selected[0])
            else:
                table = (
                    each.table if own_rows else _from_exposure(each.table, completed(first.gwas, "", ()), first.name)
                )
            if (
                first.study.select and each is not None and not own_rows
            ):  # the scan's settings say that exposures choose their own
                table = table.assign(selection_z=0.0)
            if (
                panel is not None
                and len(table)
                and (not own_rows or (each is None and first.study.reading not in self.inverted))
            ):
                self.inverted[first.study.reading] = panel.check_frequencies(table := completed(table, "", ()))
            if each is None and own_rows and self.inverted.get(first.study.reading):
                table.attrs["eaf_inverted"] = True
            table = _trusted(table)
            if kind["ld"] and panel is not None and each is not None:
                kept = table["dropped"].isna().to_numpy()
                matrices[kind["name"]], reasons = signed_ld(
                    table[kept], panel, self.settings.palindromes, self.settings.missing
                )
                table = table.assign(unsigned=pd.Series(reasons, table.index[kept], "string"))
            sets.append(Selected(table, 0 if each is None else each.linked))
        if panel is not None:
            for later in members[1:]:
                panel.check_frequencies(later.gwas)
        return Problem(members, sets, matrices)

    def _region(self, member: Member, instruments: Selected | None) -> pd.DataFrame:
        if member.reason or (self.settings.genes and instruments is not None and instruments.table.empty):
            return self.nothing
        if member.study.region is None:
            raise ValueError(f"A method needs a whole region, and {member.name or 'the exposure'} has none. {WHERE}")
        rows = allowed(member, self.context).candidates if member.candidates is None else member.candidates
        if not rows["pos"].is_monotonic_increasing:
            rows = rows.sort_values("pos", kind="stable")
        return rows.assign(dropped=rows.get("dropped"))  # the piece completes all of its regions at once

    def _proxies(self, tables: list[pd.DataFrame]) -> pd.DataFrame | None:
        """For the instruments. A region has all of its variants, and needs none."""
        settings, panel = self.settings, self.context.panel
        if settings.proxy_r2 is None or panel is None:
            return None
        variants = pd.concat([self.nothing, *tables], ignore_index=True)
        proxies = find_proxies(variants[variants["dropped"].isna()], panel, settings.proxy_r2, strict=False)
        return proxies[~self.context.excluded.covers(proxies)]

    def _add_problem(self, unit: int, problem: Problem) -> None:
        members, stacks = problem.members, self.stacks
        entry = describe(unit, members, [member.name for member in members] if self.settings.joint else ["exposure"])
        entry["error"] = problem.error
        for each in problem.sets:
            stacks["variants"].add(each.table)
        entry["ld"] = {
            name: stacks["ld"].add(pd.DataFrame({"r": r.ravel()}))[0] for name, r in problem.matrices.items()
        }
        samples = [self.context.samples(member) for member in members]
        entry["background"] = [stacks["backgrounds"].add(own) for own, _ in samples if own is not None]
        entry["z"] = [None if z is None else stacks["z"].add(pd.DataFrame({"z": z})) for _, z in samples]
        entry["companions"] = [stacks["companions"].add(_trusted(each.gwas)[list(COLUMNS)]) for each in members[1:]]
        if problem.sets[0].table.empty:
            entry["reason"] = members[0].reason or _why_empty(self.settings.sets[0], members[0])
        self.entries.append(entry)


def _why_empty(variant_set: dict[str, Any], member: Member) -> str:
    region, but = member.study.region, ", but for those excluded" * bool(member.excluded)
    strength = "" if variant_set["region"] or variant_set["p"] is None else f" with a p up to {variant_set['p']:g}"
    return f"The exposure has no variant{strength}{f' in {region}' if region else ''}{but}."


def _same_study(first: Study, second: Study) -> bool:
    """Whether a GWAS to select from is the exposure's own, under any name."""
    with suppress(OSError):
        alike = second.columns in ({}, first.columns) and second.trait in (None, first.trait)
        return alike and filecmp.cmp(first.file, second.file, shallow=False)
    return False


def _trusted(gwas: pd.DataFrame) -> pd.DataFrame:
    """A stored table could not carry a doubt about the frequencies, so they are left out."""
    return gwas.assign(eaf=np.nan) if gwas.attrs.get("eaf_inverted") else gwas


def _from_exposure(selected: pd.DataFrame, exposure: pd.DataFrame, name: str) -> pd.DataFrame:
    """The exposure's own records of variants that another GWAS selected. Only their identity is taken from that."""
    name = name or "exposure"
    ours, theirs, reasons = IndexedGwas(selected), IndexedGwas(exposure), Reasons(selected["dropped"])
    partners = Partners.find(ours, theirs, ("The selection GWAS", name))
    refuse(partners.troubles)
    partners.mark(reasons, name)
    found = match(ours.records.without_frequency(), theirs.records.take(partners.rows), "forward")
    reasons.mark((found.sign == 0) & ~found.exact, f"{name}: alleles do not match the selected variant's")
    table = exposure.reindex(partners.rows).reset_index(drop=True)
    return table.assign(snp=table["snp"].fillna(selected["snp"]), dropped=reasons.column().astype("string"))
