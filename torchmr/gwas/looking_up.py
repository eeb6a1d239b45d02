"""The pipeline's second stage: the outcomes' records of the chosen variants, as a look-up piece of `io.grid`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from torchmr.gwas.context import Context, Stack, describe, describe_failure, stacked
from torchmr.gwas.harmonise import Alignment, Harmoniser, Reasons
from torchmr.gwas.lookup import IndexedGwas
from torchmr.gwas.overlap import Overlaps
from torchmr.gwas.reading import Member, Reader, Record, new_record
from torchmr.gwas.reference import StandIns
from torchmr.gwas.regions import LEAD_P, Leads
from torchmr.gwas.variants import completed
from torchmr.io.grid import PROXY, Entry
from torchmr.io.gwas.values import COLUMNS
from torchmr.io.gwas.wanted import Wanted
from torchmr.io.notes import collecting
from torchmr.io.pieces import Piece
from torchmr.io.studies import Study

# A file's frequencies are judged on its first rows and on some runs of the panel, and so alike for any exposures.
FIRST_ROWS, PROBE_RUNS, PROBE_RUN = 300, 6, 50
UNMATCHED, SAME_STUDY = "the studies cannot be matched", "the outcome is the same study"


class Finder:
    """The variants of some exposure pieces, made ready once for any number of outcomes.

    With `apart`, outcomes that are looked up together also get the reasons that each would have by itself.
    """

    def __init__(self, chosen: Mapping[str, Piece], context: Context, apart: bool = False) -> None:
        self.apart = apart
        self.context, settings = context, context.settings
        variants, self.offsets, self.groups = Stack(), dict[str, int](), list[tuple[str, int, int]]()
        self.by_identity: dict[tuple, list[int]] = {}
        for name, piece in chosen.items():
            kept = piece.table[piece.table["dropped"].isna()]
            self.offsets[name] = variants.add(kept.assign(trait=kept["group"] + len(self.groups)))[0]
            for place, entry in enumerate(piece.about["entries"]):
                for identity in entry["identities"]:
                    own = range(len(self.groups), len(self.groups) + len(settings.sets))
                    self.by_identity.setdefault(tuple(identity), []).extend(own)
                self.groups += [(name, place, variant_set) for variant_set in range(len(settings.sets))]
        table = completed(variants.joined(), "", ())
        self.group, self.unsigned = table["trait"].to_numpy(), table["unsigned"]

        first = next(iter(chosen.values()))
        name, *later = first.about["entries"][0]["studies"]
        self.harmoniser = Harmoniser(table, name, settings.palindromes)
        runs = first.about["entries"][0].get("companions", [])
        found = [completed(first.extras["companions"][slice(*run)], "", ()) for run in runs]
        self.companions = dict(zip(later, found or [table[:0]] * len(later), strict=True))

        proxies = [piece.extras["proxies"] for piece in chosen.values() if "proxies" in piece.extras]
        self.stand_ins = None
        whole = np.array([each["region"] for each in settings.sets])[self.group % len(settings.sets)]
        self.leads = Leads(table, self.group, whole) if whole.any() and not settings.grouped else None
        if proxies and context.panel is not None:
            self.stand_ins = StandIns(pd.concat(proxies, ignore_index=True), context.panel, settings.palindromes)
            # A region has no proxies, even for a variant that is another set's instrument.
            self.replaceable = ~whole
        self.overlaps, self.first_exposures = self._overlaps(chosen)
        self.probe = self._probe()
        listed = [table, *proxies, *context.sampled, None if self.probe is None else self.probe.table]
        strong = None if self.leads is None else LEAD_P
        self.wanted = Wanted.rows_of(listed, strong, first=0 if self.probe is None else FIRST_ROWS)

    def _overlaps(self, chosen: Mapping[str, Piece]) -> tuple[Overlaps | None, dict[str, int]]:
        """Also where each piece's exposures start among them."""
        exposures, starts, sample = list[list[np.ndarray | None]](), dict[str, int](), self.context.overlap
        for name, piece in chosen.items() if sample is not None else ():
            starts[name], z = len(exposures), piece.extras["z"]["z"].to_numpy() if "z" in piece.extras else np.empty(0)
            spans = (entry.get("z", [None]) for entry in piece.about["entries"])
            exposures += [[span and z[slice(*span)] for span in own] for own in spans]
        whole = any(each["ld_scores"] for each in self.context.settings.sets)
        return None if sample is None else Overlaps(sample, exposures, whole), starts

    def _probe(self) -> IndexedGwas | None:
        if self.context.panel is None:
            return None
        panel = self.context.panel
        starts = (np.arange(PROBE_RUNS) + 0.5) * len(panel) // PROBE_RUNS
        rows = np.unique((starts[:, None] + np.arange(PROBE_RUN)).astype(int).clip(max=len(panel) - 1))
        return IndexedGwas(panel.variants(rows))

    def look_up(self, units: Sequence[Sequence[Study]]) -> Piece:
        reader = Reader([study for unit in units for study in unit], self.context.cache, self.context.panel, "outcome")
        stacks, entries, inputs = {name: Stack() for name in ("records", "matches", "backgrounds", "overlaps")}, [], []
        for number, unit in enumerate(units):
            records, own = [new_record("outcome", study) for study in unit], list[Entry]()
            with self.context.guard(records):
                members = [
                    m for study, each in zip(unit, records, strict=True) for m in self._read(reader, study, each)
                ]
                problems = [members] if self.context.settings.grouped else [[member] for member in members]
                own = [self._add(number, problem, stacks) for problem in problems]
            if not own:
                names = [study.name for study in unit]
                own = [
                    describe_failure(number, names, names if self.context.settings.grouped else ["outcome"], records)
                ]
            entries += own
            inputs.append(records)
        self._add_overlaps([entry for entry in entries if "z" in entry], stacks["overlaps"])
        extras = stacked(stacks)
        if "matches" in extras:
            extras["matches"] = extras["matches"].astype({"dropped": "category"})
        table = extras.pop("records", pd.DataFrame({"snp": []}))
        about = {"entries": entries, "inputs": inputs, "offsets": self.offsets, "first_exposures": self.first_exposures}
        return Piece(table, about, extras)

    def _add_overlaps(self, entries: list[Entry], stack: Stack) -> None:
        z = [entry.pop("z") for entry in entries]
        if self.overlaps is not None and entries:
            studies = [self.harmoniser.name, *self.companions, *entries[0]["studies"]]
            for entry, found in zip(entries, self.overlaps.with_outcomes(z, studies), strict=True):
                if found is not None:
                    entry["first_overlap"] = stack.add(found)[0]

    def _read(self, reader: Reader, study: Study, record: Record) -> list[Member]:
        gwas, found = reader.whole(study, self.wanted)
        if "inverted" not in found:
            sample = gwas
            if self.probe is not None and len(found["traits"]) == 1 and study.trait is not None:
                # The verdict is the whole file's, and must not depend on which of its traits are asked for.
                probed = Wanted.rows_of([self.probe.table], first=FIRST_ROWS)
                with collecting([]):
                    sample, _ = reader.whole(replace(study, trait=None), probed)
            found["inverted"] = self._inverted(sample, study.name or study.file)
        return reader.split(study, record, gwas.assign(eaf=np.nan) if found["inverted"] else gwas, found)

    def _inverted(self, gwas: pd.DataFrame, name: str) -> bool:
        if self.context.panel is None or self.probe is None:
            return False
        by_id = gwas["snp"].isin(self.probe.table["snp"]).to_numpy(bool)
        by_position = np.isin(gwas["pos"].to_numpy(np.int64, na_value=-1), self.probe.pos)
        sample = gwas[by_id | by_position | (np.arange(len(gwas)) < FIRST_ROWS)].drop(columns="trait", errors="ignore")
        sample.attrs = {"source": name}
        return self.context.panel.check_frequencies(sample)

    def _align(self, members: list[Member], names: list[str]) -> Alignment:
        studies = self.companions | dict(zip(names, (member.gwas for member in members), strict=True))
        if len(studies) < len(self.companions) + len(members) or self.harmoniser.name in studies:
            raise ValueError("Studies that are fitted together need names of their own.")
        if self.stand_ins is None:
            aligned = self.harmoniser.align(studies)
        else:
            spare = {name: self.stand_ins(gwas) for name, gwas in studies.items()}
            aligned = self.harmoniser.align(studies, spare, self.replaceable)

        # The harmoniser numbers only the groups that have variants.
        present = pd.unique(self.group) if aligned.troubles else self.group[:0]
        troubles = {int(present[group]): text for group, text in aligned.troubles.items()}
        same = [group for member in members for group in self.by_identity.get(tuple(member.identity), ())]
        reasons = Reasons(aligned.dropped)
        for text in self.unsigned.dropna().unique():
            reasons.mark(self.unsigned.eq(text).to_numpy(bool, na_value=False), f"its LD has no known sign: {text}")
        for text, groups in ((UNMATCHED, list(troubles)), (SAME_STUDY, same)):
            if groups:
                reasons.mark(np.isin(self.group, groups), text, replace=True)
        return aligned._replace(dropped=reasons.column(), troubles=troubles)

    def _add(self, unit: int, members: list[Member], stacks: dict[str, Stack]) -> Entry:
        names = [member.name for member in members] if self.context.settings.grouped else ["outcome"]
        aligned = self._align(members, names)
        matches: dict[str, Any] = {"dropped": aligned.dropped}
        if self.leads is not None:
            own = len(members[0].gwas)  # any stand-ins come after these
            rows = aligned.rows[names[0]]
            matches["lead_kept"] = self.leads.kept(
                members[0].gwas, np.where(rows < own, rows, -1), aligned.dropped.codes < 0
            )
        for place, member in enumerate(members if self.apart else ()):
            matches[f"dropped_{place}"] = self._align([member], [member.name]).dropped
        for place, (name, gwas) in enumerate(aligned.studies.items()):
            rows = aligned.rows[name]
            used = np.bincount(rows + 1, minlength=len(gwas) + 1)[1:] > 0
            start, _ = stacks["records"].add(gwas.loc[used, [c for c in (*COLUMNS, *PROXY) if c in gwas]])
            matches[f"row_{place}"] = np.append(start + used.cumsum() - 1, -1).astype(np.int32)[rows]
            matches[f"sign_{place}"] = aligned.signs[name]
        entry = describe(unit, members, names)
        entry["first_match"] = stacks["matches"].add(pd.DataFrame(matches))[0]
        samples = [self.context.samples(member) for member in members]
        entry["background"] = [stacks["backgrounds"].add(own) for own, _ in samples if own is not None]
        entry["z"] = [z for _, z in samples]  # until the piece's overlaps are known
        entry["troubles"] = [[*self.groups[group], text] for group, text in aligned.troubles.items()]
        return entry
