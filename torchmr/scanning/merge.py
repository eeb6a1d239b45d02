"""Join the tasks' rows into the results table, a task at a time. Only the p-values are all held at once."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from torchmr.data.export import inert
from torchmr.data.result import on_outcome
from torchmr.data.status import Status
from torchmr.scanning.analysis import FIT, FOLLOW
from torchmr.scanning.folder import EXPORT, RESULTS, SUMMARY, plain
from torchmr.scanning.multiplicity import adjusted
from torchmr.scanning.store import about
from torchmr.scanning.tasks import Scan, Task

ADJUSTED = ("pvalue_bh", "pvalue_bonferroni")


def merge(scan: Scan) -> None:
    """results.parquet comes last, and marks the folder as finished."""
    store = scan.store
    with store.lock("merge"):
        if store.finished:
            return
        scan.check_files()
        files = {stage: scan.outputs(stage) for stage in (FIT, FOLLOW)}
        corrections, counts = _corrections(scan, files)
        schema = _schema([*files[FIT], *files[FOLLOW]])
        with store.replacing(store.path / RESULTS) as results, store.replacing(store.path / EXPORT) as export:
            texts = [field.name for field in schema if field.type == pa.string()]
            with (
                pq.ParquetWriter(results, schema, use_dictionary=texts, compression="zstd") as table_writer,
                pyarrow.csv.CSVWriter(export, schema) as text_writer,
            ):
                for table in _rows(scan, files, corrections, schema):
                    table_writer.write_table(table)
                    safe = inert(table.select(texts).to_pandas())
                    columns = [
                        pa.array(safe[name], pa.string()) if name in texts else table[name] for name in schema.names
                    ]
                    text_writer.write_table(pa.table(columns, schema=schema))
            with store.replacing(store.path / SUMMARY) as summary:
                summary.write_text(json.dumps(_summary(scan, files) | counts, indent=1), encoding="utf-8")
        for draft in store.work.glob(".*.part"):  # of runs that were killed
            draft.unlink(missing_ok=True)


def _schema(files: list[Path]) -> pa.Schema:
    schemas = [plain(pq.read_schema(file).empty_table()).schema for file in files]
    fields = list(pa.unify_schemas(schemas, promote_options="permissive"))
    place = [field.name for field in fields].index("status") + 1
    return pa.schema([*fields[:place], *(pa.field(name, pa.float64()) for name in ADJUSTED), *fields[place:]])


def _corrections(scan: Scan, files: dict[str, list[Path]]) -> tuple[dict[Path, np.ndarray], dict[str, Any]]:
    """Each file's adjusted p-values, within a method and term; and the counts of statuses."""
    families: dict[tuple[str, str, bool], int] = {}
    codes, pvalues, statuses, failed = [], [], Counter[Any](), 0
    for file in (every := [*files[FIT], *files[FOLLOW]]):
        table = pq.read_table(file, columns=["pair", "method", "term", "outcome", "status", "se", "pvalue"]).to_pandas()
        # In a network, the effects among the exposures are other questions, asked again with each outcome.
        table["main"] = on_outcome(table, table["pair"])
        own, keys = pd.MultiIndex.from_frame(table[["method", "term", "main"]]).factorize()
        codes.append(np.array([families.setdefault(key, len(families)) for key in keys], dtype=np.int32)[own])
        pvalues.append(table["pvalue"].mask(table["se"] == 0).to_numpy())  # an effect that is 0 by design is no test
        statuses.update(table.drop_duplicates(["pair", "method"]).value_counts(["method", "status"]).to_dict())
        failed += table["pair"][table["status"] == Status.INPUT_ERROR.label].nunique()
    family, p = np.concatenate(codes), np.concatenate(pvalues)
    both = np.empty((2, len(p)))
    for (method, *_), code in families.items():
        rows, tests = family == code, None
        if method in scan.analysis.tiers[FOLLOW]:
            # These pairs were picked for their small p-values, so all that could have been picked count as tests.
            tests = about(scan.store.work / "followed.parquet")["tested"] * max(1, rows.sum() / len(scan.tier(FOLLOW)))
        both[:, rows] = adjusted(p[rows], tests)
    counts: dict[str, dict[str, int]] = {}
    for (method, status), count in sorted(statuses.items()):
        counts.setdefault(method, {})[status] = count
    split = np.split(both, np.cumsum([len(each) for each in codes[:-1]], dtype=int), axis=1)
    return dict(zip(every, split, strict=True)), {"statuses": counts, "failed_pairs": failed}


def _rows(
    scan: Scan, files: dict[str, list[Path]], corrections: dict[Path, np.ndarray], schema: pa.Schema
) -> Iterator[pa.Table]:
    """The first tier's tasks in order, with each pair's follow-up rows after its own."""

    def read(file: Path) -> pa.Table:
        table = plain(pq.read_table(file))
        for name, values in zip(ADJUSTED, corrections[file], strict=True):
            table = table.append_column(name, pa.array(values, from_pandas=True))
        return pa.concat_tables([schema.empty_table(), table], promote_options="permissive")

    waiting, coming = schema.empty_table(), iter(files[FOLLOW])
    for number, file in enumerate(files[FIT]):
        last = scan.pairs(Task(FIT, number))[-1]
        while not (len(waiting) and waiting["pair"][-1].as_py() > last) and (following := next(coming, None)):
            waiting = pa.concat_tables([waiting, read(following)])
        due = int(np.searchsorted(waiting["pair"].to_numpy(), last, side="right"))
        yield pa.concat_tables([read(file), waiting[:due]]).sort_by("pair") if due else read(file)
        waiting = waiting[due:]


def _summary(scan: Scan, files: dict[str, list[Path]]) -> dict[str, Any]:
    pieces, dropped = scan.pieces(), Counter[str]()
    for piece in pieces:
        dropped.update(piece.get("dropped", {}))
    return {
        "pairs": scan.settings["pairs"],
        "followed_up": len(scan.tier(FOLLOW)),
        "devices": sorted({about(file)["device"] for tier in files.values() for file in tier}),
        "instrument_rows": sum(piece.get("rows", 0) for piece in pieces),
        "dropped": dict(dropped.most_common()),
        "inputs": [record for piece in pieces for record in piece.get("inputs", ())],
    }
