"""The winner's curse, sample overlap, and the methods that use genome-wide data."""

import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import torchmr as mr
from validation import designs
from validation.cells import ESS, FEW, MANY, Cell, Size, covers, rejects
from validation.designs import SelectedDesign
from validation.genome import Genome, Traits, truths

USUAL = {
    "effect 0.2, ρ 0": SelectedDesign(0.2, 0),
    "effect 0, ρ 0.3": SelectedDesign(0, 0.3),
    "effect 0.2, ρ 0.5": SelectedDesign(0.2, 0.5),
}
HARDER = {
    "the same, with heavy tails": SelectedDesign(0.2, 0.5, heavy=True),
    "the same, with direct effects": SelectedDesign(0.2, 0.5, pleiotropy=1),
}
HARDEST = {
    "about 4 variants, with direct effects": SelectedDesign(0.2, 0.5, causal=150, pleiotropy=1),
    "effect 1, about 15 variants": SelectedDesign(1, 0, causal=600),
    "ρ 0.3 known to 0.02, 400 variants": SelectedDesign(0, 0.3, causal=15_000, rho_se=0.02),
}
GENOMES = {
    "130 variants, ρ 0.3": Traits(25),
    "220 variants, ρ 0.6": Traits(25, rho=0.6, causal=4000, size=2.6),
    "500 variants, ρ 0.5": Traits(25, rho=0.5, causal=12_000, size=2.4),
    "heavy tails, effect 0.8, ρ 0.3": Traits(25, effect=0.8, heavy=True),
    "no overlap, a shared polygenic background": Traits(25, rho=0, shared=0.6, polygenic=0.2),
}


def _answered(result: mr.Result, truth: float) -> torch.Tensor:
    return covers(result, truth)[result.n_snps > 0]


def estimators(size: Size) -> Iterator[Cell]:
    for name, design in (USUAL | HARDER | HARDEST).items():
        pairs = size.draw(design, MANY)
        results = {"conditional": mr.Conditional()(pairs)}
        if name not in HARDEST:
            results["rivw"] = mr.RIVW()(size.draw(design._replace(p=5e-5, eta=0.5), MANY))
        ivw = mr.IVW()(pairs)
        for method, result in results.items():
            bounds = (0.9, None) if name in HARDEST else (0.92, 0.98)
            others = {"IVW": _answered(ivw, design.effect)} if method == "conditional" else {}
            yield Cell(method, name, "coverage", _answered(result, design.effect), *bounds, others=others)
            if name not in HARDEST:
                others = dict.fromkeys(others, ivw.estimate - design.effect)
                yield Cell("", "", "bias", result.estimate - design.effect, -0.004, 0.004, others=others)


def corrected(size: Size) -> Iterator[Cell]:
    models = [mr.IVW(), mr.WeightedMedian(n_boot=200), mr.RAPS(), mr.DebiasedIVW(), mr.CML(1e5, n_boot=30)]
    models += [mr.LOVA(n_perm=0), mr.PCMR(n_boot=20, n_null=0)]
    for name, design in USUAL.items():
        pairs = size.draw(design, 2 * FEW)
        for model in models:
            before, after = (model(each, brief=True) for each in (pairs, mr.correct_selection(pairs)))
            before, after = (each["single"] if model.name == "pcmr" else each for each in (before, after))
            others = {"uncorrected": covers(before, design.effect)}
            yield Cell(f"{model.name}, corrected", name, "coverage", covers(after, design.effect), 0.9, others=others)


def several_studies(size: Size) -> Iterator[Cell]:
    for name, design in {
        "effect 0.8": SelectedDesign(0.8),
        "heavy tails, ρ 0.5": SelectedDesign(0.1, 0.5, heavy=True),
    }.items():
        groups = size.draw(designs.selected_groups, FEW, design=design)
        found = mr.Int2MR(target_ess=ESS)(groups, brief=True)["group1"]
        others = {"p_selection=1": covers(mr.Int2MR("laplace", p_selection=1)(groups)["group1"], design.effect)}
        yield Cell(
            "int2MR",
            f"chosen in the exposure's study, {name}",
            "coverage",
            covers(found, design.effect),
            0.9,
            others=others,
        )
    traits = size.draw(designs.selected_traits, FEW // 2)
    found = mr.FlowMR(target_ess=ESS)(traits, brief=True)
    lowest = min((covers(found.direct(name, "y"), truth) for name, truth in {"a": 0, "b": 0.5}.items()), key=torch.sum)
    yield Cell("FLOW-MR", "chosen in the exposures' studies", "lowest coverage of 2 direct effects", lowest, 0.9)


def from_files(size: Size) -> Iterator[Cell]:
    """The pairs of one scan share their files, so their rates are less certain than their number suggests."""
    with tempfile.TemporaryDirectory() as folder:
        genome = Genome(Path(folder), 10_000, size.seed)
        for number, (name, traits) in enumerate(GENOMES.items()):
            traits = traits._replace(count=max(3, round(traits.count * size.share**0.5)))
            methods = ["conditional", "ivw", "rivw", "apss"]
            table = mr.scan(*genome.write(traits), genome.panel, out=Path(folder, str(number)), methods=methods)
            truth = truths(table, traits)
            table = table.assign(
                covered=(table.ci_low <= truth) & (truth <= table.ci_high),
                found=(table.pvalue < 0.05) & (table.status == "ok"),
            )
            # `conditional` assumes that direct effects average out, and only MR-APSS allows for a shared background.
            lead = "apss" if traits.shared else "conditional"
            for measure, column, rows, bounds in (
                ("false positives, with the status ok", "found", truth == 0, (0.03 if number == 0 else None, 0.08)),
                ("coverage of the effect", "covered", truth != 0, (0.9, None)),
            ):
                own = {key: torch.tensor(table[column][rows & (table.method == key)].to_numpy()) for key in methods}
                yield Cell(f"{lead}, by scan", name, measure, own.pop(lead), *bounds, others=own)


def ld_regression(size: Size) -> Iterator[Cell]:
    random = np.random.default_rng(size.seed)
    for rg, rho, intercept in ((0, 0.3, 1), (0.5, 0, 1), (0.5, 0.3, 1.1)):
        drawn = (designs.ld_blocks(random, rg, rho, intercept) for _ in range(max(4, round(2 * FEW * size.share))))
        table = pd.concat(mr.ld_regression(["a", "b"], z, np.full((2, 1), 5e4), score, 2e5) for z, score in drawn)
        design, errors, covered = f"rg {rg}, ρ {rho}, intercept {intercept}", {}, {}
        for name, (row, truth) in {"h2": (0, 0.2), "intercept": (0, intercept), "rg": (2, rg), "rho": (2, rho)}.items():
            errors[name] = torch.tensor(table[name][row].to_numpy() - truth)
            covered[name] = errors[name].abs() < 1.96 * torch.tensor(table[f"{name}_se"][row].to_numpy())
        lowest = min(covered, key=lambda name: covered[name].sum())
        yield Cell("ldsc", design, f"lowest coverage of 4: {lowest}", covered.pop(lowest), 0.91, 0.99, others=covered)
        yield Cell("", "", "bias of rg", errors.pop("rg"), -0.015, 0.015)
        worst = max(errors, key=lambda name: errors[name].mean().abs())
        yield Cell("", "", f"largest other bias: {worst}", errors[worst], -0.003, 0.003)


def genome_wide(size: Size) -> Iterator[Cell]:
    model = mr.APSS(5e-5, intercepts=designs.APSS_INTERCEPTS, omega=designs.APSS_OMEGA)
    for effect in (0, 0.2):
        pairs = size.draw(designs.apss_model, 2 * FEW, effect=effect)
        others = {"without its background": covers(mr.APSS(5e-5)(pairs), effect)}
        yield Cell(
            "apss", f"its own model, effect {effect}", "coverage", covers(model(pairs), effect), 0.92, others=others
        )
    for name, effect, share in (
        ("no effect, ρ 0.3", 0, 0),
        ("no effect, 20% share a slope", 0, 0.2),
        ("effect 0.2", 0.2, 0),
    ):
        pairs, background = size.draw(designs.polygenic_pairs, FEW // 2, effect=effect, share=share)
        with warnings.catch_warnings(action="ignore"):  # of a background under 100,000
            result = mr.CAUSE()(pairs, background=background, brief=True)
        others = {"its interval covers": covers(result, effect), "IVW": rejects(mr.IVW()(pairs))}
        yield Cell(
            "cause",
            name,
            "power" if effect else "type I error",
            rejects(result),
            None,
            None if effect else 0.08,
            others=others,
        )
