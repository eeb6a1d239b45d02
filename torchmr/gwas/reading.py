"""Reading the pipeline's studies: each file once, split into its traits, with a record of what was found."""

import errno
import itertools
import os
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from torchmr.gwas.panel import CHECKED, Panel
from torchmr.gwas.variants import completed
from torchmr.io.checksums import checksum
from torchmr.io.gwas.read import has_traits, read_rows
from torchmr.io.gwas.values import standardised
from torchmr.io.gwas.wanted import Wanted
from torchmr.io.notes import collecting
from torchmr.io.studies import Study

PASSING = (errno.ESTALE, errno.ETIMEDOUT, errno.ENOMEM, errno.EMFILE, errno.ENFILE)
Record = dict[str, Any]  # what is known of one input


class Member(NamedTuple):
    """One trait of a study's file."""

    name: str
    gwas: pd.DataFrame
    study: Study
    scale: str | None
    identity: list[Any]  # which is the same only for the same numbers
    candidates: Any = None  # for an exposure, its rows that are within its region
    samples: Any = None  # its background and its z-scores for overlap, once the rows behind them are let go
    reason: str | None = None  # why it can have no variants
    excluded: int = 0  # how many of its variants were


def new_record(role: str, study: Study) -> Record:
    known = {"role": role, "name": study.name, "file": study.file}
    return known | dict.fromkeys(("sha256", "format", "scale", "error")) | {"notes": []}


class Reader:
    """Reads some studies. Those that share a file share its reading, for the same `Wanted`."""

    def __init__(self, studies: Sequence[Study], cache: bool, panel: Panel | None, side: str = "exposure") -> None:
        self.panel, self.side, self.divided = panel, side, dict[tuple[Any, ...], bool]()
        self.cache, self.uses = cache, Counter(study.reading for study in studies)
        self.kept: dict[tuple[Any, ...], tuple[pd.DataFrame, dict[str, Any]]] = {}

    def whole(self, study: Study, wanted: Wanted) -> tuple[pd.DataFrame, dict[str, Any]]:
        """The wanted rows of the file, of all its traits if other studies will ask for them, and what it says."""
        path, shared = Path(study.file), self.uses[study.reading] > 1
        trait = study.trait
        if shared and trait is not None and self.has_traits(study):
            trait = None
        key = study.reading, trait, wanted
        if key in self.kept:
            return self.kept[key]
        gwas = read_rows(replace(study, trait=trait), wanted, None, self.cache, self.side)
        found = {str(key): value for key, value in gwas.attrs.items()}
        gwas.attrs = {}
        if study.chain and self.panel is not None:
            _check_lifted(gwas, self.panel, study)
        if "z" in gwas:
            gwas = _with_effects(gwas, self.panel, study.file)
        found["sha256"] = found.get("sha256") or checksum(path)
        found["rows"] = gwas.groupby("trait", sort=False).indices if "trait" in gwas else {}
        if shared:
            self.kept[key] = gwas, found
        return gwas, found

    def has_traits(self, study: Study) -> bool:
        if study.reading not in self.divided:
            self.divided[study.reading] = has_traits(Path(study.file), study.columns, self.side)
        return self.divided[study.reading]

    def members(self, study: Study, record: Record, wanted: Wanted) -> list[Member]:
        return self.split(study, record, *self.whole(study, wanted))

    def split(self, study: Study, record: Record, gwas: pd.DataFrame, found: dict[str, Any]) -> list[Member]:
        """A file of one trait keeps its study's name, if it has one. The traits of other files have their own."""
        traits, scale = found["traits"], found["scale"]
        if study.trait is not None and traits and study.trait not in traits:
            raise ValueError(f"{study.file} has no trait {study.trait}.")
        record |= {"format": found["description"], "scale": scale, "sha256": found["sha256"]}
        if len(traits) > 1 and study.trait is None and (gwas["trait"].isna() & gwas["beta"].notna()).any():
            raise ValueError(f"{study.file} holds several traits, and some rows name none. Name it in every row.")
        if study.trait is None and len(traits) > 1:
            record["traits"] = len(traits)
        members, plain = [], gwas.drop(columns="trait") if "trait" in gwas else gwas
        wanted = traits if study.trait is None and traits else [study.trait]
        rows = [found["rows"].get(trait, np.arange(0)) for trait in wanted]
        if len(traits) > 1:  # in one step, since each would copy the table's text
            plain = plain.take(np.concatenate(rows))
        for trait, size, end in zip(wanted, map(len, rows), itertools.accumulate(map(len, rows)), strict=True):
            own = (plain.iloc[end - size : end] if len(traits) > 1 else plain).reset_index(drop=True)
            name = (trait if study.trait is None and len(traits) > 1 else study.name or trait) or ""
            own.attrs = {"source": name or study.file}
            members.append(Member(name, own, study, scale, [found["sha256"], trait, found["columns"].get("beta")]))
        return members


def _check_lifted(gwas: pd.DataFrame, panel: Panel, study: Study) -> None:
    """Its rsIDs would still find their variants after the wrong chain, but every region would be another."""
    named = gwas[gwas["snp"].str.startswith("rs", na=False) & gwas["pos"].notna()]
    named = completed(named[:: 1 + len(named) // CHECKED].drop(columns="trait", errors="ignore"), study.file, ())
    rows = panel.locate(named, strict=False)
    moved = (named["pos"].to_numpy(float) != panel.pos[rows])[rows >= 0]
    if len(moved) and moved.mean() > 0.5:
        raise ValueError(
            f"After lifting, the variants of {study.file} are not at their places in the panel. Its chain, "
            f"{Path(study.chain or '').name}, must lead from the study's genome build to the panel's."
        )


def _with_effects(gwas: pd.DataFrame, panel: Panel | None, file: str) -> pd.DataFrame:
    """z-scores become effects with the panel's frequencies, which are never used to orient the study's alleles."""
    if gwas["n"].isna().all():
        raise ValueError(f"{file} has only z-scores, which need a sample size. Give it a column, or its option n.")
    if panel is None and gwas["beta"].isna().all():
        raise ValueError(f"{file} has only z-scores, which need frequencies. Give it a column eaf, or a panel (--ld).")
    beta, se, frequency = gwas["beta"].to_numpy(), gwas["se"].to_numpy(), np.full(len(gwas), np.nan)
    if panel is not None:
        rows = panel.locate(completed(gwas.drop(columns="trait", errors="ignore"), file, ()), strict=False)
        frequency[rows >= 0] = panel.records(rows[rows >= 0]).frequency
    derived, waiting = standardised(gwas["z"].to_numpy(), frequency, gwas["n"].to_numpy()), gwas["z"].notna()
    return gwas.drop(columns="z").assign(beta=np.where(waiting, derived[0], beta), se=np.where(waiting, derived[1], se))


@contextmanager
def recording(records: list[Record], present: Container[str]) -> Iterator[None]:
    """Keep cautions and any failure with the inputs. Trouble with the machine stops the run, which can resume.

    So does the absence of a file that was `present` when the work was planned, as when a mount is lost.
    """
    notes: list[str] = []
    try:
        with collecting(notes):
            yield
    except Exception as error:
        unread, cause = next((record for record in records if not record["sha256"]), records[0]), error.__context__
        if isinstance(error, FileNotFoundError):
            if unread["file"] in present and not os.path.exists(unread["file"]):
                raise
        elif (
            isinstance(error, OSError | MemoryError)
            or isinstance(cause, MemoryError)
            or getattr(cause, "errno", 0) in PASSING
        ):
            raise
        unread["error"] = str(error) if isinstance(error, ValueError | OSError) else f"{unread['file']}: {error!r}"
    records[0]["notes"] = list(dict.fromkeys(records[0]["notes"] + notes))
