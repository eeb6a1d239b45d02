"""Run a scan's tasks: in this process, as one shard of several, or on dask.distributed."""

import logging
import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from torchmr.inference.execution import QUIET_SECONDS
from torchmr.scanning.analysis import FIT, FOLLOW
from torchmr.scanning.from_table import TableSource
from torchmr.scanning.tasks import PREPARE, READ, Resources, Scan, Task, run_task

log = logging.getLogger("torchmr")
Submit = Callable[[Task], Any]  # which returns a future
MOST_READERS = 8  # each holds about 0.4 GB of a large file


def run(scan: Scan, submit: Submit, shard: tuple[int, int] = (1, 1)) -> None:
    """Do what is missing of a shard's share. Files are read ahead while pairs are fitted."""

    def share(stage: str) -> list[Task]:
        first, last = (scan.count(stage) * place // shard[1] for place in (shard[0] - 1, shard[0]))
        return [Task(stage, number) for number in range(first, last)]

    with tqdm(desc="Reading", unit=" batches", delay=QUIET_SECONDS, leave=False, disable=None, smoothing=0.05) as bar:
        if isinstance(scan.source, TableSource):  # this process may have it in memory
            scan.source.prepare()
        # Every shard needs every exposure. It begins with its own, and skips those that others have begun.
        order = dict.fromkeys([*share(PREPARE), *(Task(PREPARE, number) for number in range(scan.count(PREPARE)))])
        bar.total = len(order)
        for future in [submit(task) for task in order]:
            future.result()
            bar.update()
        for future in [submit(Task(READ, number)) for number in dict.fromkeys(scan.source.early_readings)]:
            future.result()
        reading = {task.number: submit(task) for task in share(READ)}
        _fit(scan, share(FIT), reading, submit, bar, "Fitting")
        for future in reading.values():
            future.result()
        if all(path.exists() for path in scan.outputs(FIT)):
            _fit(scan, share(FOLLOW), {}, submit, bar, "Following up")


def _fit(scan: Scan, tasks: list[Task], reading: dict[int, Any], submit: Submit, bar: tqdm, name: str) -> None:
    left = {task: len(scan.pairs(task)) for task in tasks if not scan.output(task).exists()}
    if not left:
        return
    bar.desc, bar.unit, bar.delay = name, " pairs", 0
    bar.reset(sum(left.values()))
    pending: deque[tuple[Any, int]] = deque()

    def collect(wait: bool) -> None:
        while pending and (wait or pending[0][0].done()):
            future, pairs = pending.popleft()
            future.result()
            bar.update(pairs)

    for task, pairs in left.items():
        for part in filter(reading.__contains__, scan.source.readings_for(scan.pairs(task))):
            reading[part].result()
        pending.append((submit(task), pairs))
        collect(wait=False)
    collect(wait=True)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def here(scan: Scan) -> Iterator[Submit]:
    """Threads read. Fitting stays in the calling thread, where an interrupt reaches it."""
    pool = ThreadPoolExecutor(min(MOST_READERS, cores()))

    def submit(task: Task) -> Future[None]:
        if task.stage in (PREPARE, READ):
            return pool.submit(scan.run, task)
        done: Future[None] = Future()
        done.set_result(scan.run(task))  # type: ignore[func-returns-value]
        return done

    try:
        yield submit
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def on_dask(scan: Scan, scheduler: Any, workers: int | None) -> Iterator[Submit]:
    """`scheduler` is an address, a client, or "local" for a cluster on this machine with a worker for each GPU."""
    try:
        from distributed import Client, KilledWorker, LocalCluster
    except ImportError:
        raise ValueError("A cluster needs dask.distributed, which torchmr's cluster extra installs.") from None
    gpus = torch.cuda.device_count() if scheduler == "local" and scan.resources.device in ("auto", "cuda") else 0
    with ExitStack() as stack:
        if scheduler == "local":
            count = workers or gpus or min(MOST_READERS, cores())
            threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), max(1, cores() // count))
            # Without its own certificates, any user of this machine could run code in the cluster.
            options = {
                "security": True,
                "host": "127.0.0.1",
                "dashboard_address": None,
                "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            }
            cluster = LocalCluster(
                n_workers=count,
                threads_per_worker=2,
                memory_limit=0,
                env=threads,
                silence_logs=logging.ERROR,
                **options,
            )
            scheduler = stack.enter_context(cluster)
        client = (
            scheduler if isinstance(scheduler, Client) else stack.enter_context(Client(scheduler, set_as_default=False))
        )
        if not client.nthreads():
            log.info("Waiting for a worker to join the scheduler.")
        place = scan.store.path.resolve(), scan.settings["id"], scan.resources, gpus
        try:
            yield lambda task: client.submit(_on_worker, *place, task, pure=False, priority=int(task.stage != READ))
        except KilledWorker as error:
            raise OSError(
                f"Workers keep dying, perhaps for lack of memory. The finished work is kept. {error}"
            ) from None


def _on_worker(path: Path, identity: str, resources: Resources, gpus: int, task: Task) -> None:
    from distributed import get_worker

    # A local cluster numbers its workers, and a restarted one keeps its number.
    run_task(path, identity, resources._replace(device=f"cuda:{get_worker().name % gpus}") if gpus else resources, task)
