"""The five papers' designs, through the public interface. Only replicates that a measure does not use are skipped."""

import itertools
from collections.abc import Iterator

import pandas as pd
import torch

import torchmr as mr
from benchmarks.harness import DATA
from validation import beyond, selection
from validation.cells import ESS, FEW, FEWEST, MANY, Cell, Size, covers, rejects
from validation.cis import drug_targets
from validation.controls import controls


def standard(pairs: mr.Pairs) -> dict[str, mr.Result]:
    models = {"IVW": mr.IVW(), "Egger": mr.Egger(), "median": mr.WeightedMedian(), "mode": mr.WeightedMode()}
    return {name: model(pairs) for name, model in models.items()}


def pcmr_causality(size: Size) -> Iterator[Cell]:
    nulls = [(0, share, 0.05**0.5, None, 0.05, "0 to 3%") for share in (0, 0.1, 0.2, 0.3)]
    nulls += [(0, 0.4, 0.05**0.5, None, 0.08, "3%"), (0, 0.5, 0.05**0.5, None, None, "13%")]
    for effect, share, shared, *wanted in [*nulls, (0.1, 0.3, 0.365, 0.7, None, "80%"), (0.1, 0, 0, 0.39, None, "39%")]:
        pairs = size.draw(
            mr.simulate.pcmr, MANY, effect=effect, pleiotropic_share=share, pleiotropic_effect=shared
        ).data
        others = {name: rejects(result) for name, result in standard(pairs).items()}
        design, measure = f"effect {effect}, {share:.0%} pleiotropic", "power" if effect else "type I error"
        result = mr.PCMR(n_boot=0)(pairs)
        yield Cell("PCMR", design, measure, rejects(result), *wanted, others)
        preferred = torch.where(result.preferred == 1, rejects(result["single"]), rejects(result))
        yield Cell("", "", "the same, of the preferred row", preferred, *wanted[:2])


def pcmr_pleiotropy(size: Size) -> Iterator[Cell]:
    for share, background, *wanted in (
        (0, 10_000, None, 0.06, "4.7%"),
        (0, 0, None, 0.06, ""),
        (0.3, 10_000, 0.88, None, "92%"),
        (0.3, 0, 0.78, None, ""),
    ):
        drawn = size.draw(mr.simulate.pcmr, FEW, pleiotropic_share=share, background=background)
        found = mr.PCMR()(drawn.data, background=drawn.background, brief=True).pleiotropy_pvalue < 0.05
        others = {
            "Cochran's Q": mr.IVW()(drawn.data).q_pvalue,
            "Egger's intercept": mr.Egger()(drawn.data).intercept_pvalue,
        }
        design = f"{share:.0%} pleiotropic, {'with' if background else 'no'} background"
        measure = "pleiotropy test's " + ("power" if share else "type I error")
        yield Cell("PCMR", design, measure, found, *wanted, {name: p < 0.05 for name, p in others.items()})


def lova(size: Size) -> Iterator[Cell]:
    kinds = [("balanced", 2, 0.4), ("directional", 3, 0.4), *((f"confounded by {x}", 4, x) for x in (0.1, 0.4, 0.7))]
    designs = {"no pleiotropy": {"scenario": 1}} | {
        f"{name}, {share:.0%} invalid": {"scenario": scenario, "confounding": confounding, "invalid_share": share}
        for (name, scenario, confounding), share in itertools.product(kinds, (0.3, 0.5, 0.7))
    }
    for design, options in designs.items():
        null, real = (size.draw(mr.simulate.lova, MANY, effect=effect, **options).data for effect in (0, 0.2))
        result, others = mr.LOVA()(null), standard(null)
        rates = {"permutation": result.permutation_pvalue <= 0.05} | {
            name: rejects(each) for name, each in others.items()
        }
        yield Cell("LOVA", design, "type I error", rejects(result), None, 0.09, others=rates)
        yield Cell("", "", "bias", result.estimate, -0.02, 0.02, others={k: v.estimate for k, v in others.items()})
        rates = {name: covers(each, 0.2) for name, each in standard(real).items()}
        yield Cell("", "", "coverage of 0.2", covers(mr.LOVA(n_perm=0)(real), 0.2), 0.87, others=rates)
    result = mr.LOVA(n_perm=0)(size.draw(mr.simulate.lova, MANY, scenario=1, effect=0.8).data)
    yield Cell(
        "LOVA",
        "no pleiotropy, effect 0.8",
        "found, within 0.1",
        rejects(result) & ((result.estimate - 0.8).abs() < 0.1),
        0.95,
    )


def _difference(data: mr.GroupedPairs) -> tuple[torch.Tensor, torch.Tensor]:
    """IVW in each group's own study, and the test and interval of the difference."""
    first, second = (
        mr.IVW()(
            mr.Pairs(
                data.beta_exposure, data.se_exposure, data.beta_outcome[..., k], data.se_outcome[..., k], ld=data.ld
            )
        )
        for k in (-2, -1)
    )
    return second.estimate - first.estimate, 1.96 * torch.hypot(first.se, second.se)


def int2mr(size: Size) -> Iterator[Cell]:
    hmc, laplace = ("int2MR", mr.Int2MR(target_ess=ESS), FEW), ("int2MR, Laplace", mr.Int2MR("laplace"), MANY)
    for (name, model, count), design, options, paper in (
        (hmc, "GWAS-sized", {}, ""),
        (laplace, "GWAS-sized", {}, ""),
        (hmc, "the paper's, combined 20,000", {"design": "paper", "combined": 20_000}, "4.8 to 7.0%"),
        (laplace, "the paper's, no combined", {"design": "paper", "combined": 0}, "4.6 to 7.2%"),
        (hmc, "GWAS-sized, overlap 0.6", {"overlap": 0.6}, ""),
        (laplace, "GWAS-sized, overlap 0.6", {"overlap": 0.6}, ""),
        (laplace, "60 variants in LD of 0.6", {"ld": 0.6, "variants": 60}, ""),
    ):
        null, real = (size.draw(mr.simulate.int2mr, count, interaction=each, **options).data for each in (0, 0.1))
        (gap, half), (real_gap, real_half), result = _difference(null), _difference(real), model(real, brief=True)
        found = rejects(model(null, brief=True))
        yield Cell(name, design, "type I error", found, None, 0.07, paper, {"IVW by group": gap.abs() > half})
        yield Cell(
            "",
            "",
            "coverage of 0.1",
            covers(result, 0.1),
            0.93,
            others={"IVW by group": (real_gap - 0.1).abs() < real_half},
        )
        yield Cell(
            "",
            "",
            "power",
            rejects(result),
            None if options else 0.7,
            others={"IVW by group": real_gap.abs() > real_half},
        )
    for combined in (10_000, 50_000):
        data = size.draw(mr.simulate.int2mr, MANY, design="paper", interaction=0.05, combined=combined).data
        alone = mr.GroupedPairs(
            data.beta_exposure, data.se_exposure, data.beta_outcome[..., 1:], data.se_outcome[..., 1:], [0, 1]
        )
        both = {"with it": rejects(laplace[1](data)), "without": rejects(laplace[1](alone))}
        design, gain = (
            f"the paper's, interaction 0.05, combined {combined:,}",
            both["with it"].double() - both["without"].double(),
        )
        yield Cell(laplace[0], design, "power gained from the combined study", gain, 0, others=both)


def _coverage(name: str, design: str, model: mr.FlowMR, data: mr.Traits, direct: torch.Tensor) -> Iterator[Cell]:
    """The direct effects on the outcome, beside multivariable IVW; those among the exposures; and the indirect."""
    result, usual, places = (
        model(data, brief=True),
        mr.MultivariableIVW()(data),
        {n: i for i, n in enumerate(data.names)},
    )
    indirect = torch.linalg.inv(torch.eye(len(direct), device=direct.device) - direct) - direct
    for term, truth in (("direct", direct), ("indirect", indirect)):
        true = {edge: float(truth[places[edge[1]], places[edge[0]]]) for edge in result.edges}
        found = {edge: covers(row, true[edge]) for edge in true if (row := result[term, *edge]).se.nansum() > 0}
        others = [covers(usual["causal", *edge], true[edge]) for edge in found if edge[1] == data.names[-1]]
        lowest = min(found.values(), key=torch.sum)
        compared = {"multivariable IVW": min(others, key=torch.sum)} if term == "direct" else {}
        measure = (
            f"lowest coverage of {len(found)} {term} effects" if len(found) > 1 else f"coverage of the {term} effect"
        )
        yield Cell(*((name, design) if term == "direct" else ("", "")), measure, lowest, 0.9, others=compared)


def flowmr_three(size: Size) -> Iterator[Cell]:
    for trait, factor in [(0, 1), *itertools.product(range(3), (20, 0.05))]:
        drawn = size.draw(mr.simulate.flowmr, FEW)
        data, scale = drawn.data, drawn.data.beta.new_ones(3)
        scale[trait] = factor
        design = "3 traits" + f", {data.names[trait]} times {factor}" * (factor != 1)
        scaled = mr.Traits(data.beta * scale, data.se * scale, data.names, mask=data.mask)
        yield from _coverage(
            "FLOW-MR", design, mr.FlowMR(target_ess=ESS), scaled, drawn.truth["direct"][0] * scale[:, None] / scale
        )
    drawn = size.draw(mr.simulate.flowmr, MANY)
    yield from _coverage("FLOW-MR, Laplace", "3 traits", mr.FlowMR("laplace"), drawn.data, drawn.truth["direct"][0])


def flowmr_real(size: Size) -> Iterator[Cell]:
    """As in the paper: real estimates, soft-thresholded and shuffled, with their own standard errors as noise."""
    if not (DATA / "flowmr").exists():
        return
    real = mr.Traits.from_frame(pd.read_csv(DATA / "flowmr/bmi_t2d.csv"))[0]
    direct = torch.tensor([[0, 0, 0], [0.7, 0, 0], [0.3, 1, 0]], dtype=torch.float64)

    def design(n: int, seed: int, device: str) -> mr.Traits:
        generator, own = torch.Generator().manual_seed(seed), torch.nn.functional.softshrink(real.beta, 0.01)
        order = torch.rand(n, *own.shape, generator=generator).argsort(1)
        truth = own.expand(n, -1, -1).gather(1, order) @ torch.linalg.inv(torch.eye(3) - direct).T
        beta = truth + real.se * torch.randn(truth.shape, generator=generator, dtype=torch.float64)
        return mr.Traits(beta, real.se, real.names, mask=((truth / real.se)[..., :2].abs() > 3.89).any(2)).to(device)

    yield from _coverage(
        "FLOW-MR", "3 traits, from real effects", mr.FlowMR(target_ess=ESS), size.draw(design, FEW), direct
    )


def flowmr_seven(size: Size) -> Iterator[Cell]:
    drawn = size.draw(mr.simulate.flowmr, FEWEST, traits=7, variants=400)
    yield from _coverage("FLOW-MR", "7 traits", mr.FlowMR(target_ess=ESS), drawn.data, drawn.truth["direct"][0])


def sensitivity(size: Size) -> Iterator[Cell]:
    """The paper's cohorts of 2,500, in which the true effect and both confounders' effects are 0.5."""
    strong, invalid, unequal = [0.5, 1.5, 1, 0.5, 1.5, 1], [0.8, 1, 1.2, 0, 0, 0], [0.1, 0.15, 0.2, 0.3, 0.35, 0.4]
    for design, estimator, maf, own, pattern, direct, confounder, paper in (
        ("one variant, a direct effect", "tsls", [0.1], [2], [1], 1, 0, ""),
        ("one variant, through a confounder", "tsls", [0.1], [2], [1], 0, 1, ""),
        ("score of six, equal frequencies", "score", [0.1] * 6, strong, invalid, 0.5, 0.5, "0.004 to 0.007"),
        ("score of six, unequal frequencies", "score", unequal, strong, invalid, 0.5, 0.5, "0.033 to 0.108"),
        ("six variants, unequal frequencies", "tsls", unequal, strong, invalid, 0.5, 0.5, ""),
    ):
        result = mr.TwoStage("score" if estimator == "score" else "variants")(
            size.draw(_cohorts, MANY, maf=maf, own=own, pattern=pattern, direct=direct, confounder=confounder)
        )
        patterns = {"direct_pattern": pattern, "confounder_pattern": pattern}
        analysis = mr.Sensitivity(estimate=result.estimate, own_effect=own, estimator=estimator, maf=maf, **patterns)
        left = analysis(direct, confounder, 0.5, 0.5).estimate - 0.5
        yield Cell(
            "Sensitivity",
            design,
            "bias left after correction",
            left,
            0,
            0,
            paper,
            {"uncorrected": result.estimate - 0.5},
        )


def _cohorts(
    n: int, seed: int, device: str, maf: list, own: list, pattern: list, direct: float, confounder: float
) -> mr.Cohort:
    generator = torch.Generator().manual_seed(seed)
    genotypes = (torch.rand(2, n, 2500, len(maf), generator=generator) < torch.tensor(maf)).sum(0).double()
    first, second, x, y = torch.randn(4, n, 2500, generator=generator, dtype=torch.float64)
    strength, spread = (genotypes @ genotypes.new_tensor(values) for values in (own, pattern))
    shared = 0.5 * first + 0.5 * (second + confounder * spread)
    x = strength + shared + x
    return mr.Cohort(genotypes, x, 0.5 * x + direct * spread + shared + y).to(device)


STUDIES = {
    study.__name__.replace("_", "-"): study
    for study in (pcmr_causality, pcmr_pleiotropy, lova, int2mr, flowmr_three, flowmr_real, flowmr_seven, sensitivity)
}
STUDIES |= {
    f"beyond-{name}": study
    for name, study in {
        "pairs": beyond.pair_methods,
        "pcmr": beyond.pcmr_beyond,
        "lova": beyond.lova_beyond,
        "several": beyond.several_studies,
        "flowmr": beyond.flowmr_beyond,
        "ld": beyond.correlated_variants,
    }.items()
}
STUDIES |= {
    f"selection-{name}": study
    for name, study in {
        "estimators": selection.estimators,
        "corrected": selection.corrected,
        "several": selection.several_studies,
        "files": selection.from_files,
        "ldsc": selection.ld_regression,
        "genome-wide": selection.genome_wide,
    }.items()
}
STUDIES |= {"cis": drug_targets, "controls": controls}
