"""However a scan is stopped, shared out or repeated, it gives the table of an unbroken one."""

import contextlib
import errno
import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import socket
import threading
import time

import pandas as pd
import pytest
from helpers import assert_same_folder

import torchmr as mr
from torchmr.cli import main
from torchmr.scanning.store import Store
from torchmr.scanning.tasks import Scan

OPTIONS = {"methods": ["ivw", mr.WeightedMedian(n_boot=50)], "follow_up": mr.PCMR(n_boot=10, n_null=0), "task_size": 2}
# Children start from a process that has done the imports, and nothing else.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torchmr.scanning.api", "scipy.special", "bed_reader", "pyarrow.dataset"])


@pytest.fixture(scope="module")
def unbroken(files, tmp_path_factory):
    return mr.scan(*files, out=tmp_path_factory.mktemp("whole"), load=False, **OPTIONS)


def started(files, out, **options):
    process = CONTEXT.Process(target=mr.scan, args=files, kwargs={"out": out, **OPTIONS, **options})
    process.start()
    return process


def test_a_scan_killed_at_random_moments(files, unbroken, tmp_path):
    generator, progress = random.Random(0), set()

    def written():  # os.walk, unlike rglob, passes over a folder that the scan has just removed
        return sum(name.endswith(".parquet") for *_, names in os.walk(tmp_path) for name in names)

    while not (tmp_path / "results.parquet").exists():
        before, process = written(), started(files, tmp_path)
        wanted = before + generator.randrange(3)
        while process.is_alive() and written() < wanted:
            time.sleep(0.002)
        time.sleep(generator.uniform(0, 0.05))
        process.kill()
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
        progress.add(before)
    assert len(progress) >= 4
    assert_same_folder(tmp_path, unbroken)


def test_a_full_disk_at_any_write(files, unbroken, tmp_path, monkeypatch):
    real, room, stops = os.fsync, [], 0

    def fsync(descriptor):
        try:
            room.pop()
        except IndexError:
            os.ftruncate(descriptor, 10)
            raise OSError(errno.ENOSPC, "No space left on device") from None
        real(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setenv("TORCHMR_CACHE", str(tmp_path / "cache"))
    while not (tmp_path / "out/results.parquet").exists():
        room[:] = range(min(stops, 1 if stops < 25 else 3))
        try:
            mr.scan(*files, out=tmp_path / "out", cache=True, **OPTIONS)
        except OSError:
            stops += 1
    assert stops >= 25
    assert not list(tmp_path.rglob("*.part"))
    assert_same_folder(tmp_path / "out", unbroken)


def limited(files, out, size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    try:
        mr.scan(*files, out=out, **OPTIONS)
    except OSError:
        os._exit(7)


def test_writes_that_the_system_cuts_short(files, unbroken, tmp_path):
    for size in (500, 9_000, 25_000):
        process = CONTEXT.Process(target=limited, args=(files, tmp_path, size))
        process.start()
        process.join()
        assert process.exitcode == 7
    mr.scan(*files, out=tmp_path, **OPTIONS)
    assert_same_folder(tmp_path, unbroken)


def test_two_runs_on_one_folder(files, unbroken, tmp_path):
    for process in [started(files, tmp_path) for _ in range(3)]:
        process.join()
        assert process.exitcode == 0
    assert_same_folder(tmp_path, unbroken)


@pytest.mark.parametrize("rounds", [1, 2])
def test_shards_and_their_merge(files, unbroken, tmp_path, rounds, capsys):
    assert mr.scan(*files, out=tmp_path, shard="3/4", **OPTIONS) is None
    assert main(["merge", str(tmp_path)]) == 1
    assert "5 of the 6 tasks" in capsys.readouterr().err
    for _ in range(rounds):
        for process in [started(files, tmp_path, shard=(place, 4)) for place in (4, 1, 2, 3)]:
            process.join()
    assert rounds == 1 or len(list(tmp_path.glob(".work/*/*/follow-*"))) == 2
    assert main(["merge", str(tmp_path)]) == 0
    assert_same_folder(tmp_path, unbroken)


def test_a_dask_cluster_that_loses_a_worker(files, unbroken, tmp_path):
    import psutil

    killed = []

    def kill_a_worker():
        while not list(tmp_path.glob(".work/*/*/fit-*")):
            time.sleep(0.002)
        workers = [child for child in psutil.Process().children() if "spawn_main" in " ".join(child.cmdline())]
        workers[0].kill()
        killed.append((tmp_path / "results.parquet").exists())

    threading.Thread(target=kill_a_worker, daemon=True).start()
    mr.scan(*files, out=tmp_path, workers=2, **OPTIONS)
    assert killed == [False]
    assert_same_folder(tmp_path, unbroken)


def test_a_scheduler_by_its_address(files, unbroken, tmp_path):
    from distributed import LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}
    with LocalCluster(n_workers=2, threads_per_worker=2, processes=False, **options) as cluster:
        mr.scan(*files, out=tmp_path, scheduler=cluster.scheduler_address, **OPTIONS)
    assert_same_folder(tmp_path, unbroken)


@pytest.mark.parametrize("shard", [None, "1/3"])
def test_changed_settings_and_inputs_are_refused(files, tmp_path, shard):
    copy = shutil.copy(files.exposures[0], tmp_path)
    given, out = ([copy], *files[1:]), tmp_path / "out"
    mr.scan(*given, out=out, shard=shard, task_size=1)
    stored = {path: path.read_bytes() for path in out.rglob("*.parquet")}
    for options, change in (({"seed": 1}, "seed was 0"), ({"r2": 0.01}, "r2"), ({"methods": "ivw"}, "methods had 3")):
        with pytest.raises(ValueError, match=change):
            mr.scan(*given, out=out, **options)
    os.utime(copy)
    mr.scan(*given, out=out, shard=shard)
    with open(copy, "r+") as stream:
        stream.write("SNP")
    with pytest.raises(ValueError, match=r"exposure_1\.tsv has changed"):
        mr.scan(*given, out=out)
    assert stored == {path: path.read_bytes() for path in out.rglob("*.parquet")}
    (out / "stored/outcomes/mine.txt").write_text("kept")
    assert len(mr.scan(given[0], files.outcomes[0], files.panel, out=out, overwrite=True)) == 3
    assert [path.suffix for path in sorted(out.glob("stored/outcomes/*"))] == [".parquet", ".txt"]


def test_a_run_stops_when_another_replaces_its_analysis(files, unbroken, tmp_path, monkeypatch):
    real = Scan._fit

    def interrupted(self, task):
        monkeypatch.undo()
        piece = real(self, task)
        mr.scan(*files, out=tmp_path, overwrite=True, **OPTIONS)
        return piece

    monkeypatch.setattr(Scan, "_fit", interrupted)
    with pytest.raises(ValueError, match="replaced"):
        mr.scan(*files, out=tmp_path, methods="divw")
    assert_same_folder(tmp_path, unbroken)


def test_other_files_and_newer_formats_are_left_alone(files, unbroken, tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(FileExistsError):
        mr.scan(*files, out=tmp_path, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["results.csv"]
    with pytest.raises(ValueError, match="holds the input"):
        mr.scan(instruments=unbroken.path / "results.csv", out=unbroken.path, overwrite=True)
    with pytest.raises(FileNotFoundError):
        mr.scan(instruments=tmp_path / "absent.csv", out=unbroken.path, overwrite=True)
    assert unbroken.finished
    (tmp_path / "settings.json").write_text(json.dumps({"torchmr_format": 3}))
    with pytest.raises(ValueError, match="Upgrade"):
        mr.open_results(tmp_path)


def test_a_file_that_vanishes_for_a_while_fails_nothing(files, unbroken, tmp_path, monkeypatch):
    real, moved = Scan.run, tmp_path / "away"
    copies = [shutil.copy(path, tmp_path) for path in files.outcomes]

    def unmounted(self, task):
        if task.stage == "prepare" and task.number == 0:
            os.rename(copies[1], moved)
        real(self, task)

    monkeypatch.setattr(Scan, "run", unmounted)
    with pytest.raises(FileNotFoundError):
        mr.scan(files.exposures, copies, files.panel, out=tmp_path / "o", **OPTIONS)
    monkeypatch.undo()
    os.rename(moved, copies[1])
    table = mr.scan(files.exposures, copies, files.panel, out=tmp_path / "o", **OPTIONS)
    pd.testing.assert_frame_equal(table, unbroken.results())


def test_a_panel_that_gains_a_file_is_refused(files, tmp_path):
    for name in ("a", "b"):
        for part in (".bed", ".bim", ".fam"):
            shutil.copy(files.panel.with_suffix(part), tmp_path / f"{name}{part}")
        with pytest.raises(ValueError, match="come or gone") if name == "b" else contextlib.nullcontext():
            mr.scan(files.exposures[0], files.outcomes[0], tmp_path, out=tmp_path / "o")


def test_a_task_with_many_variants_is_fitted_in_runs(files, unbroken, tmp_path, monkeypatch):
    monkeypatch.setattr("torchmr.scanning.tasks.MOST_ROWS", 5)
    pd.testing.assert_frame_equal(mr.scan(*files, out=tmp_path, **OPTIONS), unbroken.results())
    assert len(mr.open_results(tmp_path).variants()) == len(unbroken.variants())


def test_processes_that_share_no_locks_agree_on_one_run(files, unbroken, tmp_path, monkeypatch):
    """As where locks are local to a node: another shard plans and begins while this one is planning."""
    real = Store.begin

    def overtaken(self):
        monkeypatch.setattr(Store, "begin", real)
        mr.scan(*files, out=tmp_path, shard="2/2", **OPTIONS)
        real(self)

    monkeypatch.setattr(Store, "lock", lambda *_: contextlib.nullcontext())
    monkeypatch.setattr(Store, "begin", overtaken)
    mr.scan(*files, out=tmp_path, shard="1/2", **OPTIONS)
    assert len(list(tmp_path.glob(".work/run-*"))) == 1
    mr.merge_scan(tmp_path)
    assert_same_folder(tmp_path, unbroken)


@pytest.mark.parametrize("written", [True, False])
def test_the_lock_of_a_job_killed_on_another_machine_is_taken_over(files, unbroken, tmp_path, monkeypatch, written):
    monkeypatch.setattr("torchmr.scanning.store.LEASE_SECONDS", 0.3)
    mr.scan(*files, out=tmp_path, shard="1/2", **OPTIONS)
    store = Store(tmp_path, mr.open_results(tmp_path).settings)
    with store.lock("merge"):
        (file,) = (tmp_path / ".work/locks").iterdir()
        record = file.read_text().replace(socket.gethostname(), "another-node")
    file.write_text(record if written else "")
    mr.scan(*files, out=tmp_path, **OPTIONS)
    assert_same_folder(tmp_path, unbroken)
