"""The layers hold, and the documented code runs."""

import ast
import json
import re
import runpy
import subprocess
import sys

import pytest
from helpers import ROOT, shared
from matplotlib import pyplot

import torchmr as mr

ALLOWED = {
    "data": set(),
    "inference": set(),
    "gwas": {"data"},
    "methods": {"data", "inference"},
    "simulate": {"data", "inference"},
    "scanning": {"data", "inference", "gwas", "methods"},
    "enrichment": {"data", "gwas", "scanning"},
    "plot": {"data", "inference", "methods", "scanning"},
    "report": {"data", "plot", "scanning", "methods"},
    "cli": {"scanning", "report", "gwas", "data", "inference", "methods", "simulate"},
}
# What a layer knows nothing of.
UNKNOWN = {
    "inference": ["pandas"],
    "gwas": ["torch"],
    "methods": ["pathlib", "cyclopts"],
    "scanning": [r"torchmr\.methods\.(?!(base|registry|driver|diagnostics|background)\.)\w+"],
    "cli": ["torch", "numpy", "scipy"],
}
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()]


@pytest.mark.parametrize("layer", [path.parent.name for path in sorted(ROOT.glob("torchmr/*/__init__.py"))])
def test_a_layer_imports_only_from_those_above_it(layer):
    modules = set()
    for path in (ROOT / "torchmr" / layer).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom | ast.Import):
                assert not getattr(node, "level", 0), f"{path} has a relative import"
                within = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                modules |= {within + alias.name for alias in node.names}
    used = {name.split(".")[1] for name in modules if name.startswith("torchmr.")} - {"__version__", layer}
    assert used <= ALLOWED[layer] <= set(list(ALLOWED)[: list(ALLOWED).index(layer)])
    assert not [name for name in modules for unknown in UNKNOWN.get(layer, ()) if re.match(rf"{unknown}(\.|$)", name)]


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
