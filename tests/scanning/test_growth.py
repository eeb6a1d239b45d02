"""A scan that grows, is mended or is replaced does only the missing work, and never loses a result on the way."""

import os
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_folder

import torchmr as mr
from torchmr.cli import main
from torchmr.io import table_file
from torchmr.scanning import running, store

OPTIONS = {"methods": ["ivw", mr.LOVA(n_perm=0, n_boot=10)], "follow_up": mr.PCMR(n_boot=10, n_null=0)}


@pytest.fixture(scope="module")
def at_once(files, tmp_path_factory):
    return mr.scan(*files, out=tmp_path_factory.mktemp("whole"), load=False, **OPTIONS)


def contents(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file() and ".work" not in file.parts}


def test_a_scan_grown_in_steps_is_the_one_made_at_once(files, at_once, tmp_path, work):
    exposures, outcomes, panel = files
    mr.scan(exposures[1:3], outcomes[1], panel, out=tmp_path, **OPTIONS)
    shutil.rmtree(tmp_path / ".work")
    work.reset()
    mr.scan(exposures[1:3], outcomes, panel, out=tmp_path, task_size=1, **OPTIONS)
    assert (sorted(work.read), work.clumped, work.fitted["fit"]) == (["outcome_1.tsv", "outcome_3.tsv"], 0, 4)
    assert work.fitted["follow"] == 1
    work.reset()
    mr.scan(*files, out=tmp_path, **OPTIONS)
    assert (len(work.read), work.clumped, work.fitted) == (2 + 3, 2, {"fit": 6, "follow": 1})
    assert_same_folder(tmp_path, at_once)
    work.reset()
    turned = mr.scan(exposures[::-1], outcomes, panel, out=tmp_path, **OPTIONS)
    mr.scan(*files, out=tmp_path, **OPTIONS)
    assert (work.read, work.fitted, turned.exposure[0]) == ([], {}, "exposure_4")
    assert_same_folder(tmp_path, at_once)


@pytest.mark.parametrize("seed", range(4))
def test_any_order_of_growth_and_interruption(files, at_once, tmp_path, work, seed):
    generator, chosen = np.random.default_rng(seed), [[], []]
    for step in range(3):
        for own, every in zip(chosen, files[:2], strict=True):
            own += [path for path in generator.permutation(every)[: generator.integers(not step, 3)] if path not in own]
            generator.shuffle(own)
        mr.scan(
            *chosen, files.panel, out=tmp_path, task_size=2, shard=generator.choice([None, "1/2", "2/2"]), **OPTIONS
        )
    mr.scan(*files, out=tmp_path, task_size=2, **OPTIONS)
    assert (work.clumped, work.fitted["fit"]) == (4, 12)
    assert_same_folder(tmp_path, at_once)


def test_a_pair_that_no_longer_passes_loses_its_follow_up(files, tmp_path):
    first = mr.scan(files.exposures[:2], files.outcomes[1], files.panel, out=tmp_path / "p", methods="ivw")
    options = {"methods": "ivw", "follow_up": mr.LOVA(n_perm=0), "follow_fdr": float(first.pvalue[0]) * 1.01}
    small = mr.scan(files.exposures[0], files.outcomes[1], files.panel, out=tmp_path / "o", **options)
    assert "lova" in set(small.method)
    for name in ("o", "whole"):
        mr.scan(*files, out=tmp_path / name, **options)
    assert_same_folder(tmp_path / "o", tmp_path / "whole")


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("fault", ["absent", "junk", "another build", "misspelt", "unreadable"])
def test_a_mended_file_costs_only_its_own_pairs(files, at_once, tmp_path, work, side, fault, monkeypatch):
    source, given = files[side][1], [list(files.exposures), list(files.outcomes)]
    given[side][1] = copy = tmp_path / source.name
    first = [list(each) for each in given]
    if fault == "junk":
        copy.write_text("no\ttable\n1\t2\n")
    elif fault == "another build":
        table = pd.read_csv(source, sep="\t")
        table.assign(snp="v" + table.snp, pos=table.pos + 7).to_csv(copy, sep="\t", index=False)
    elif fault == "misspelt":
        first[side][1] = tmp_path / "misspelt.tsv"
    with monkeypatch.context() as patch:
        if fault == "unreadable":  # which no file is to root
            shutil.copy(source, copy)
            find_header, access = table_file.find_header, os.access

            def denied(path, *arguments):
                if path == copy:
                    raise PermissionError(13, "Permission denied")
                return find_header(path, *arguments)

            patch.setattr(table_file, "find_header", denied)
            patch.setattr(os, "access", lambda path, mode: str(path) != str(copy) and access(path, mode))
        with pytest.warns(match="input_error"):
            mr.scan(*first, files.panel, out=tmp_path / "o", **OPTIONS)
    if fault != "unreadable":
        shutil.copy(source, copy)
    work.reset()
    table = mr.scan(*given, files.panel, out=tmp_path / "o", **OPTIONS)
    assert (work.clumped, work.fitted["fit"]) == [(1, 3), (0, 4)][side]
    pd.testing.assert_frame_equal(table, at_once.results(), rtol=1e-7)
    pd.testing.assert_frame_equal(mr.open_results(tmp_path / "o").instruments(), at_once.instruments())


def test_results_are_replaced_or_left_out_only_by_overwriting(files, at_once, tmp_path, work):
    outcomes, out = [*files.outcomes[:2], tmp_path / "outcome_3.tsv"], tmp_path / "o"
    pd.read_csv(files.outcomes[2], sep="\t")[:2000].to_csv(outcomes[2], sep="\t", index=False)
    mr.scan(files.exposures, outcomes, files.panel, out=out, **OPTIONS)
    shutil.copy(files.outcomes[2], outcomes[2])
    before = contents(out)
    for given, message in ((outcomes, "outcome_3.tsv has changed"), (outcomes[:2], "has results for outcome_3")):
        with pytest.raises(ValueError, match=message):
            mr.scan(files.exposures, given, files.panel, out=out, **OPTIONS)
    assert contents(out) == before
    work.reset()
    table = mr.scan(files.exposures, outcomes, files.panel, out=out, overwrite=True, **OPTIONS)
    assert (work.read, work.fitted["fit"]) == (["outcome_3.tsv"], 4)
    pd.testing.assert_frame_equal(table, at_once.results(), rtol=1e-7)
    work.reset()
    mr.scan(files.exposures, outcomes, files.panel, out=out, overwrite=True, **OPTIONS)
    assert (len(work.read), work.fitted["fit"], len(contents(out))) == (7, 12, len(before))


def test_a_file_that_has_been_read_is_not_needed_again(files, at_once, tmp_path):
    exposures = [shutil.copy(path, tmp_path) for path in files.exposures]
    mr.scan(exposures, files.outcomes[0], files.panel, out=tmp_path / "o", **OPTIONS)
    for path in exposures:
        os.remove(path)
    table = mr.scan(exposures, files.outcomes, files.panel, out=tmp_path / "o", **OPTIONS)
    pd.testing.assert_frame_equal(table, at_once.results(), rtol=1e-7)


def test_an_overwrite_that_fails_leaves_the_results(files, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    scan = ["scan", "--exposure", str(files.exposures[0]), "--ld", str(files.panel), "--out", "a", "--outcome"]
    assert main([*scan, str(files.outcomes[0])]) == 0
    before = contents(tmp_path / "a")
    assert main([*scan, "misspelt.tsv", "--overwrite"]) == 1
    assert main([*scan, str(files.outcomes[0]), "--p", "1e-300", "--overwrite"]) == 1
    assert capsys.readouterr().err.count("Every pair failed") == 2
    assert contents(tmp_path / "a") == before

    table = mr.simulate.lova().data.to_frame().filter(regex="^(beta|se)_")
    table.to_csv("t.csv", index=False)
    table[:2].to_csv("two.csv", index=False)
    for out in ("b", "b.csv"):
        assert main(["fit", "t.csv", "--out", out]) == 0
        assert main(["fit", "t.csv", "--out", out, "--method", "ivw,cml", "--overwrite"]) == 1
        assert main(["fit", "two.csv", "--out", out, "--method", "egger", "--overwrite"]) == 1
    assert len(mr.open_results("b").results()) == len(pd.read_csv("b.csv")) == 6
    assert main(["fit", "t.csv", "--out", "b"]) == 0


@pytest.mark.filterwarnings("ignore:The variants were clumped")
def test_a_folder_is_whole_wherever_an_overwrite_stops(files, tmp_path, monkeypatch):
    given, real, allowed, seen = (files.exposures[:2], files.outcomes[:1], files.panel), os.replace, [], []
    mr.scan(*given, out=tmp_path, methods=mr.LOVA(n_perm=0))

    def replace(source, target):
        if not allowed:
            raise KeyboardInterrupt
        allowed.pop()
        real(source, target)

    monkeypatch.setattr(store.os, "replace", replace)
    for stop in range(30):
        allowed[:] = range(stop)
        shutil.copytree(tmp_path, out := tmp_path.with_name(f"{tmp_path.name}-{stop}"))
        try:
            mr.scan(*given, out=out, methods="ivw", r2=0.9, overwrite=True)
            break
        except KeyboardInterrupt:
            folder = mr.open_results(out)
        seen.append(folder.results().method[0])
        assert folder.settings["analysis"]["methods"][0]["name"] == seen[-1] == next(iter(folder.summary["statuses"]))
        assert folder.instruments().dropped.isna().sum() == folder.results().n_snps.sum()
        assert len(folder.variants()) == (folder.results().n_snps.sum() if seen[-1] == "lova" else 0)
        allowed[:] = range(100)
        assert mr.scan(*given, out=out, methods="ivw", r2=0.9, overwrite=True).method[0] == "ivw"
    assert (seen[0], seen[-1], seen == sorted(seen, reverse=True), stop < 29) == ("lova", "ivw", True, True)


def test_a_grid_stores_no_copy_of_the_effects_for_each_pair(tmp_path):
    files = mr.simulate.files(tmp_path, 40, 2, loci=100, hits=60, suffix=".parquet")
    folder = mr.scan(*files, out=tmp_path / "o", methods="ivw", load=False)
    looked_up = [len(pd.read_parquet(file)) for file in (tmp_path / "o/stored/outcomes").iterdir()]
    assert (len(folder.instruments()), len(looked_up), max(looked_up) <= 500) == (4800, 2, True)


def stop(*arguments):
    raise KeyboardInterrupt


def interrupted(*arguments, at="torchmr.scanning.running.run", **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(at, stop)
        with pytest.raises(KeyboardInterrupt):
            mr.scan(*arguments, **options)


@pytest.mark.parametrize("damage", ["negated", "emptied"])
def test_a_file_that_differs_only_while_a_scan_grows_leaves_no_trace(files, tmp_path, damage):
    outcome, real = tmp_path / "outcome.tsv", running.run
    shutil.copy(files.outcomes[0], outcome)
    mr.scan(files.exposures[0], outcome, files.panel, out=tmp_path / "grown")

    def after_damage(*arguments):
        table = pd.read_csv(outcome, sep="\t")
        outcome.write_text(table.assign(beta=-table.beta).to_csv(sep="\t", index=False) if damage == "negated" else "")
        real(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(running, "run", after_damage)
        with pytest.raises(ValueError, match=r"has changed|could be read before"):
            mr.scan(files.exposures[:2], outcome, files.panel, out=tmp_path / "grown")
    shutil.copy(files.outcomes[0], outcome)
    for name in ("grown", "whole"):
        mr.scan(files.exposures[:2], outcome, files.panel, out=tmp_path / name)
    assert_same_folder(tmp_path / "grown", tmp_path / "whole")


@pytest.mark.parametrize("role", ["exposure", "outcome"])
def test_growth_after_a_killed_overwrite_that_kept_part_of_a_piece(files, tmp_path, role):
    own, other = (files.exposures, files.outcomes) if role == "exposure" else (files.outcomes, files.exposures)
    traits = [pd.read_csv(path, sep="\t").assign(trait=name) for name, path in zip("ABC", own, strict=False)]
    pd.concat(traits).to_csv(tmp_path / "many.csv", index=False)

    def studies(names):
        rows = [(tmp_path / "many.csv", role, name, name) for name in names]
        rows.append((other[0], "outcome" if role == "exposure" else "exposure", "other", None))
        return {"manifest": pd.DataFrame(rows, columns=["file", "role", "name", "trait"]), "ld": files.panel}

    mr.scan(**studies("AB"), out=tmp_path / "grown")
    interrupted(**studies("A"), out=tmp_path / "grown", overwrite=True)
    for name in ("grown", "whole"):
        mr.scan(**studies("ABC"), out=tmp_path / name)
    assert_same_folder(tmp_path / "grown", tmp_path / "whole")


def test_a_killed_overwrite_still_guards_the_results(files, tmp_path):
    mr.scan(*files, out=tmp_path)
    interrupted(*files, out=tmp_path, overwrite=True)
    with pytest.raises(ValueError, match="has results for exposure_2"):
        mr.scan(files.exposures[0], files.outcomes, files.panel, out=tmp_path)


def test_a_first_scan_with_overwrite_resumes(files, tmp_path, work):
    interrupted(*files, out=tmp_path, overwrite=True, at="torchmr.scanning.api.merge")
    work.reset()
    assert len(mr.scan(*files, out=tmp_path, overwrite=True)) > 0
    assert (work.read, work.fitted) == ([], {})
