"""The layers hold, and the documented code runs."""

import ast
import graphlib
import json
import re
import runpy
import subprocess
import sys

import grimp
import pytest
from helpers import ROOT, shared
from matplotlib import pyplot

import torchmr as mr

PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()]


def test_no_files_import_each_other():
    """The layers themselves are import-linter's contracts, in pyproject.toml."""
    graph = grimp.build_graph("torchmr", cache_dir=None)
    modules = graph.modules - {"torchmr"}  # whose names load on first use
    graphlib.TopologicalSorter(
        {name: graph.find_modules_directly_imported_by(name) & modules for name in modules}
    ).prepare()


def test_the_tests_mirror_the_layers():
    layers = {path.parent.name for path in ROOT.glob("torchmr/*/__init__.py")}
    assert {path.parent.name for path in ROOT.glob("tests/*/test_*.py")} == layers


def test_only_the_defaults_and_the_methods_themselves_name_a_method():
    # The sensitivity analysis also takes published estimates, whose estimator the user names.
    exempt = ("methods/", "simulate/", "defaults.py", "cli/simulate.py", "cli/sensitivity.py", "analysis/sensitivity/")
    for path in (ROOT / "torchmr").rglob("*.py"):
        if not path.relative_to(ROOT / "torchmr").as_posix().startswith(exempt):
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Compare | ast.Subscript | ast.Dict | ast.Call):
                    parts = [part.value for part in ast.iter_child_nodes(node) if isinstance(part, ast.Constant)]
                    assert not set(parts) & set(mr.METHODS), f"{path}, line {node.lineno}"


def test_a_fit_imports_none_of_the_heavy_libraries():
    code = "import sys, torchmr as mr; mr.fit(mr.simulate.lova().data, ['ivw', 'lova']); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"matplotlib", "jinja2", "distributed", "pyro", "cyclopts", "bed_reader", "torch._dynamo"} & set(loaded)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_in_the_docs_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if "height.tsv.gz" in page.read_text():
        (tmp_path / "panel").mkdir()
        files = {"height.tsv.gz": "ukb_height_chr22.fastGWA.gz", "disease.tsv.gz": "PH251_chr21_22.txt.gz"}
        files |= {f"panel/eur.{part}": f"1000G_eur_chr22.{part}" for part in ("bed", "bim", "fam")}
        for name, source in files.items():
            (tmp_path / name).symlink_to(shared(f"ld/{source}"))
    names = {}
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(code, names)
    pyplot.close("all")
    assert names["mr"] is mr


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.*py*")), ids=lambda path: path.name)
def test_the_examples_run(path, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if path.suffix == ".py":
        names = runpy.run_path(str(path), run_name="__main__")
        assert capsys.readouterr().out
    else:
        names = {}
        for cell in json.loads(path.read_text())["cells"]:
            if cell["cell_type"] == "code":
                exec("".join(cell["source"]), names)
        assert pyplot.get_fignums()
    pyplot.close("all")
    assert names["mr"] is mr
    if path.stem == "layer":
        assert names["errors"]["learned weights"] < 0.6 * names["errors"]["unweighted IVW"]


def test_every_status_is_documented_and_every_method_exported():
    page = (ROOT / "docs/results.md").read_text()
    assert all(f"| {status.value} | `{status.label}` |" in page and status.meaning for status in mr.Status)
    assert all(getattr(mr, method.__name__) is method for method in mr.METHODS.values())
    assert all(getattr(mr, name) is not None for name in mr.__all__)


def test_links_in_the_docs_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#\s]*)(?:#([^)]+))?\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text()) if anchor else []
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], (
                anchor
            )
