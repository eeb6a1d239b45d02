"""Every method's tests and intervals on designs that its paper leaves out, but under its own assumptions."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from bed_reader import open_bed, to_bed

import torchmr as mr
from benchmarks.harness import DATA
from validation import designs
from validation.cells import ESS, FEW, MANY, Cell, Size, covers, rejects
from validation.designs import ChainDesign, PairDesign

VALID = {
    "3 variants": PairDesign(3),
    "5 variants": PairDesign(5),
    "10 variants": PairDesign(10),
    "errors that differ tenfold": PairDesign(unequal=10),
    "a strong effect": PairDesign(effect=2, z=60),
    "a noisy outcome": PairDesign(outcome_noise=20),
    "a noisy exposure": PairDesign(effect=0.02, outcome_noise=0.1),
}
BALANCED = {
    "pleiotropy on 4 variants": PairDesign(4, pleiotropy=2),
    "pleiotropy on 10 variants": PairDesign(10, pleiotropy=2),
    "mild pleiotropy on 60": PairDesign(60, pleiotropy=0.7),
    "pleiotropy and unequal errors": PairDesign(pleiotropy=1, unequal=3),
}
OVERLAP = {"correlated errors": PairDesign(60, effect=0, z=8, rho=0.5)}
WEAK = {"weak variants": PairDesign(100, effect=1, z=4)}
# Each method, the designs that it claims to allow, its further tests, and those of them that any direct effects break.
PAIR_METHODS = (
    (mr.IVW(), VALID | BALANCED, (), ("q_adjusted",)),
    (mr.Egger(), VALID | BALANCED, ("intercept",), ("q_adjusted",)),
    (mr.WeightedMedian(n_boot=200), VALID, (), ()),
    (mr.SimpleMode(n_boot=200), VALID, (), ()),
    (mr.WeightedMode(n_boot=200), VALID, (), ()),
    (mr.DebiasedIVW(), VALID | BALANCED | WEAK, (), ()),
    (mr.RAPS(), VALID | BALANCED | WEAK, (), ()),
    (mr.ConMix(), VALID, (), ()),
    (mr.CML(n_boot=50), VALID | WEAK, (), ()),
    (mr.PRESSO(n_boot=200), VALID, (), ("global",)),
    (mr.LOVA(n_perm=0), VALID | OVERLAP, (), ("directional", "inside", "valid_directional", "valid_inside")),
)
MOST_WRONG = 0.08


def misses(result: mr.Result, truth: float) -> torch.Tensor:
    """The wrong answers that no status warns of."""
    return (result.status == 0) & ~covers(result, truth)


def _worst(name: str, measure: str, found: dict[str, torch.Tensor], most: float = MOST_WRONG) -> Cell:
    design = max(found, key=lambda each: found[each].double().mean())
    return Cell(name, f"worst of {len(found)}: {design}", measure, found[design], None, most)


def pair_methods(size: Size) -> Iterator[Cell]:
    for model, allowed, tests, strict_tests in PAIR_METHODS:
        results = {name: model(size.draw(design, MANY), brief=True) for name, design in allowed.items()}
        missed = {name: misses(result, allowed[name].effect) for name, result in results.items()}
        yield _worst(model.name, "interval misses, with the status ok", missed)
        for test in (*tests, *strict_tests):
            nulls = [name for name in results if test in tests or not allowed[name].pleiotropy]
            yield _worst(
                "", f"{test} test's type I error", {n: getattr(results[n], f"{test}_pvalue") < 0.05 for n in nulls}
            )


def pcmr_beyond(size: Size) -> Iterator[Cell]:
    allowed = {name: design for name, design in (VALID | BALANCED | OVERLAP).items() if design.variants > 6}
    results = {name: mr.PCMR(n_boot=2, n_null=0)(size.draw(each, FEW), brief=True) for name, each in allowed.items()}
    for term in ("causal", "single"):
        missed = {name: misses(result[term], allowed[name].effect) for name, result in results.items()}
        yield _worst("PCMR" * (term == "causal"), f"the {term} interval misses, with the status ok", missed, 0.1)


def lova_beyond(size: Size) -> Iterator[Cell]:
    cohorts = size.draw(designs.confounded_cohorts, FEW)
    result, design = mr.LOVA(n_perm=200)(cohorts), "one cohort, no effect, F of 37"
    yield Cell("LOVA", design, "type I error", rejects(result), None, MOST_WRONG)
    yield Cell("", "", "permutation test's", result.permutation_pvalue <= 0.05, None, MOST_WRONG)
    yield Cell(
        "tsls", design, "interval misses, with the status ok", misses(mr.TwoStage()(cohorts), 0), None, MOST_WRONG
    )
    for design, slope, strength in (("a minority at slope 0", 0, 1), ("a stronger minority at slope 1.5", 1.5, 3)):
        pairs = size.draw(designs.two_groups_of_variants, MANY, invalid_slope=slope, invalid_size=strength)
        result = mr.LOVA(n_boot=0, n_perm=0)(pairs)
        wrong = (result.status == 0) & ((result.estimate - 0.8).abs() > 0.3)
        yield Cell("LOVA", design, "the minority's slope, with the status ok", wrong, None, 0.01)


def several_studies(size: Size) -> Iterator[Cell]:
    chain = ChainDesign((0.5, 0, 0.3), own=(0.06, 0.06, 0.015), errors=(0.005,) * 3)
    for model in (mr.MultivariableIVW(), mr.MultivariableEgger()):
        results = {f"{n} variants": model(size.draw(chain._replace(variants=n), MANY)) for n in (4, 6, 10, 60)}
        yield _worst(model.name, "interval misses, with the status ok", {k: misses(v, 0) for k, v in results.items()})
    for name, model, count in (
        ("int2MR", mr.Int2MR(target_ess=ESS), FEW),
        ("int2MR, Laplace", mr.Int2MR("laplace"), MANY),
    ):
        results = {f"{n} variants": model(size.draw(designs.groups, count, variants=n), brief=True) for n in (3, 4, 10)}
        yield _worst(name, "interval misses, with the status ok", {k: misses(v, 0) for k, v in results.items()}, 0.1)
        yield _worst("", "joint test's type I error", _joint_nulls(model, size, count), 0.1)


def _joint_nulls(model: mr.Int2MR, size: Size, count: int) -> dict[str, torch.Tensor]:
    found = {}
    for variants in (4, 10):
        data = size.draw(designs.groups, count, variants=variants)
        y = data.beta_outcome - 0.2 * data.beta_exposure[..., None]
        null = mr.GroupedPairs(data.beta_exposure, 0.004, y, 0.01, [0, 1])
        found[f"{variants} variants"] = model(null, brief=True).joint_pvalue < 0.05
    return found


CHAINS = {
    "a noisy first study": ChainDesign(),
    "the same, with effects of one sign": ChainDesign((0.8, 0.5, 0)),
    "a far noisier first study": ChainDesign(errors=(0.04, 0.004, 0.005)),
    "effects of opposite signs": ChainDesign((-0.6, 0.4, -0.8), own=(0.02, 0.015, 0.008)),
    "large effects": ChainDesign((1.5, -1, 1.2), own=(0.02, 0.02, 0.01)),
    "a few large own effects": ChainDesign((0.7, 0, 1), own=(0.008,) * 3, errors=(0.025, 0.003, 0.02), heavy=True),
    "rarer variants with larger effects": ChainDesign((0.5, 0, 0.3), 100, (0.03, 0.03, 0.005), (0.005,) * 3, 5),
    "unequal errors alone": ChainDesign((0.5, 0, 0.3), 100, (0.03, 0.03, 0.005), (0.005,) * 3, 5, larger=False),
    "variants chosen in other studies": ChainDesign((0.7, 0.3, 1), 300, selected=True),
    "10 variants": ChainDesign((0.5, 0, 0.3), 10, (0.04, 0.04, 0.01), (0.005,) * 3),
}


def flowmr_beyond(size: Size) -> Iterator[Cell]:
    laplace = {}
    for name, design in CHAINS.items():
        result = mr.FlowMR(target_ess=ESS)(size.draw(design, FEW // 2), brief=True)
        quick = mr.FlowMR("laplace")(size.draw(design, FEW))
        edges = dict(zip([("first", "second"), ("first", "last"), ("second", "last")], design.direct, strict=True))
        lowest = min((covers(result.direct(*edge), truth) for edge, truth in edges.items()), key=torch.sum)
        laplace[name] = max((misses(quick.direct(*edge), truth) for edge, truth in edges.items()), key=torch.sum)
        yield Cell("FLOW-MR", name, "lowest coverage of 3 direct effects", lowest, 0.9)
    yield _worst("FLOW-MR, Laplace", "interval misses, with the status ok", laplace, 0.1)


def correlated_variants(size: Size) -> Iterator[Cell]:
    """Real LD. The truth is that of 378 people, and the panel has every second one."""
    if not (DATA / "ld").exists():
        return
    height = mr.read_gwas(DATA / "ld/ukb_height_chr22.fastGWA.gz", p=5e-8)
    for name, gwas in (("1000G_eur_chr22", height), ("1000G_eur_chr1_dense", None)):
        with tempfile.TemporaryDirectory() as folder, open_bed(DATA / f"ld/{name}.bed") as bed:
            fields = {key: getattr(bed, key) for key in ("sid", "chromosome", "bp_position", "allele_1", "allele_2")}
            to_bed(Path(folder, "half.bed"), bed.read()[::2].copy(), fields)
            candidates = _one_region(bed) if gwas is None else gwas
            for r2 in (0.1, 0.3, 0.8):
                index = mr.clump(candidates, Path(folder, "half"), r2=r2, keep_dropped=True).query("dropped.isna()")
                index = index[~(index.effect_allele + index.other_allele).isin(["AT", "TA", "CG", "GC"])]
                truth, panel = (mr.ld_matrix(index, each) for each in (DATA / f"ld/{name}", Path(folder, "half")))
                x, se = index.beta.to_numpy(), index.se.to_numpy()
                y = size.draw(designs.correlated_nulls, MANY, x=x, se=se, ld=truth.to_numpy())
                linked, plain = (mr.Pairs(x, se, y, se, snp=index.snp.tolist(), ld=ld) for ld in (panel, None))
                others = {"without LD": rejects(mr.IVW()(plain)), "RAPS on its subset": rejects(mr.RAPS()(linked))}
                design = f"{len(index)} variants at r² {r2}, {'one region' if gwas is None else 'one chromosome'}"
                yield Cell("IVW with LD", design, "type I error", rejects(mr.IVW()(linked)), 0.03, 0.07, others=others)


def _one_region(bed: open_bed) -> pd.DataFrame:
    """A protein's associations, from five causal variants among the common ones."""
    random, genotypes = np.random.default_rng(0), np.nan_to_num(bed.read(dtype="float64"))
    common = np.flatnonzero(abs(genotypes.mean(0) - 1) < 0.9)
    ld = np.corrcoef(genotypes[:, common].T)
    z = ld[:, random.choice(len(common), 5)] @ random.normal(0, 25, 5)
    alleles = {"effect_allele": bed.allele_1[common], "other_allele": bed.allele_2[common]}
    return pd.DataFrame({"snp": bed.sid[common], **alleles, "beta": 0.01 * z, "se": 0.01, "neg_log10_p": z**2 / 4.1})
