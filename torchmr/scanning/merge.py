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

from torchmr.analysis.multiplicity import adjusted
from torchmr.data.result import answered, on_outcome
from torchmr.data.status import Status
from torchmr.io.export import inert
from torchmr.io.folder import EXPORT, RESULTS, SUMMARY
from torchmr.io.pieces import plain, read_about, read_parquet
from torchmr.scanning.analysis import FIT, FOLLOW
from torchmr.scanning.runs import Run
from torchmr.scanning.tasks import Scan, Task

ADJUSTED = ("pvalue_bh", "pvalue_bonferroni")


def merge(scan: Scan) -> None:
    """The results are made whole in the run's own folder, results.parquet last, and only then moved into place."""
    store = scan.store
    with store.lock("merge"):
        if store.finished:
            return
        if not (store.home / RESULTS).exists():
            _write(scan)
        store.publish()


def _write(scan: Scan) -> None:
    store, files = scan.store, {stage: scan.outputs(stage) for stage in (FIT, FOLLOW)}
    Run(store.path, store.settings, published=False).check_files()
    corrections, counts, with_answers = _corrections(scan, files)
    summary = _summary(scan, files, with_answers) | counts
    had_work = store.settings["run"] > 1 or (store.path / RESULTS).exists()
    if store.settings["overwrite"] and had_work and not len(with_answers):
        store.abandon()
        errors = [record["error"] for record in summary["inputs"] if record.get("error")]
        statuses = ", ".join(sorted({status for own in counts["statuses"].values() for status in own}))
        raise ValueError(f"Every pair failed ({errors[0] if errors else statuses}), so {store.path} is left as it was.")
    schema = _schema([*files[FIT], *files[FOLLOW]])
    texts = [field.name for field in schema if field.type == pa.string()]
    with store.replacing(store.home / RESULTS) as results, store.replacing(store.home / EXPORT) as export:
        with (
            pq.ParquetWriter(results, schema, use_dictionary=texts, compression="zstd") as table_writer,
            pyarrow.csv.CSVWriter(export, schema) as text_writer,
        ):
            for table in _rows(scan, files, corrections, schema):
                table_writer.write_table(table)
                safe = inert(table.select(texts).to_pandas())
                columns = [pa.array(safe[name], pa.string()) if name in texts else table[name] for name in schema.names]
                text_writer.write_table(pa.table(columns, schema=schema))
        with store.replacing(store.home / SUMMARY) as draft:
            draft.write_text(json.dumps(summary, indent=1), encoding="utf-8")
        store.check_wanted()


def _schema(files: list[Path]) -> pa.Schema:
    schemas = [plain(pq.read_schema(file).empty_table()).schema for file in files]
    fields = list(pa.unify_schemas(schemas, promote_options="permissive"))
    place = [field.name for field in fields].index("status") + 1
    return pa.schema([*fields[:place], *(pa.field(name, pa.float64()) for name in ADJUSTED), *fields[place:]])


def _corrections(scan: Scan, files: dict[str, list[Path]]) -> tuple[dict[Path, np.ndarray], dict[str, Any], np.ndarray]:
    """Each file's adjusted p-values, within a method and term; the counts of statuses; and the answered pairs."""
    unknown = 0
    families: dict[tuple[str, str, bool], int] = {}
    codes, pvalues, with_answers, statuses, failed = [], [], [], Counter[Any](), 0
    for file in (every := [*files[FIT], *files[FOLLOW]]):
        table = read_parquet(
            file, ["pair", "method", "term", "outcome", "status", "estimate", "se", "pvalue"]
        ).to_pandas()
        with_answers.append(table["pair"][answered(table)].unique())
        # In a network, the effects among the exposures are other questions, asked again with each outcome.
        table["main"] = on_outcome(table, table["pair"])
        own, keys = pd.MultiIndex.from_frame(table[["method", "term", "main"]]).factorize()
        codes.append(np.array([families.setdefault(key, len(families)) for key in keys], dtype=np.int32)[own])
        pvalues.append(table["pvalue"].mask(table["se"] == 0).to_numpy())  # an effect that is 0 by design is no test
        statuses.update(table.drop_duplicates(["pair", "method"]).value_counts(["method", "status"]).to_dict())
        if "overlap" in pq.read_schema(file).names and file in files[FIT]:
            doubted = read_parquet(file, ["overlap"])["overlap"].to_pandas().eq("unknown") & answered(table)
            unknown += table["pair"][doubted].nunique()
        failed += table["pair"][table["status"] == Status.INPUT_ERROR.label].nunique()
    family, p = np.concatenate(codes), np.concatenate(pvalues)
    both = np.empty((2, len(p)))
    for (method, *_), code in families.items():
        rows, tests = family == code, None
        if method in scan.analysis.tiers[FOLLOW]:
            # These pairs were picked for their small p-values, so all that could have been picked count as tests.
            tests = read_about(scan.store.work / "followed.parquet")["tested"] * max(
                1, rows.sum() / len(scan.tier(FOLLOW))
            )
        both[:, rows] = adjusted(p[rows], tests)
    counts: dict[str, dict[str, int]] = {}
    for (method, status), count in sorted(statuses.items()):
        counts.setdefault(method, {})[status] = count
    split = np.split(both, np.cumsum([len(each) for each in codes[:-1]], dtype=int), axis=1)
    totals = {"statuses": counts, "failed_pairs": failed, "overlap_unknown": unknown}
    return dict(zip(every, split, strict=True)), totals, np.concatenate(with_answers)


def _rows(
    scan: Scan, files: dict[str, list[Path]], corrections: dict[Path, np.ndarray], schema: pa.Schema
) -> Iterator[pa.Table]:
    """The first tier's tasks in order, with each pair's follow-up rows after its own."""

    def read(file: Path) -> pa.Table:
        table = plain(read_parquet(file))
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


def _summary(scan: Scan, files: dict[str, list[Path]], with_answers: np.ndarray) -> dict[str, Any]:
    devices = {device for tier in files.values() for file in tier for device in read_about(file)["devices"]}
    return {
        "pairs": len(scan.source),
        "followed_up": len(scan.tier(FOLLOW)),
        "devices": sorted(devices),
        "columns": {tier: pq.read_schema(own[0]).names if own else [] for tier, own in files.items()},
        "variant_sets": {k: m.needs.variant_set for tier in scan.analysis.tiers.values() for k, m in tier.items()},
        **scan.source.summary(with_answers),
    }
