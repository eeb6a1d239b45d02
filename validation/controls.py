"""Every method on real pairs whose truth is known."""

from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

import torchmr as mr
from benchmarks.harness import DATA
from validation.cells import Size

HEADING = (
    "\n| Method | False positives | Median for a true 1 | Coverage of 1 "
    "| Corrected: false positives | Median | Coverage |\n" + "| --- " * 7 + "|"
)
MODELS = [mr.Conditional(), mr.IVW(), mr.Egger(), mr.WeightedMedian(), mr.SimpleMode(), mr.WeightedMode()]
MODELS += [mr.DebiasedIVW(), mr.RAPS(), mr.ConMix(), mr.CML(200_000), mr.PRESSO(), mr.LOVA(), mr.PCMR(), mr.APSS()]
# The least coverage, by method and by whether it is corrected; and the most that PCMR's pleiotropy test may reject.
REQUIRED, MOST_PLEIOTROPY = {("conditional", False): 0.9, ("ivw", True): 0.85, ("raps", True): 0.85}, 0.08


class Row(NamedTuple):
    text: str
    met: bool = True

    def __str__(self) -> str:
        return self.text + " **missed**" * (not self.met)


def _rates(table: pd.DataFrame) -> tuple[list[str], float]:
    """Among the pairs that have an answer, whatever its status."""
    same = table[(table.category == "same_trait") & table.ci_low.notna()]
    null = table[(table.category == "negative_control") & table.pvalue.notna()]
    covered = ((same.ci_low <= 1) & (same.ci_high >= 1)).mean()
    cells = [f"{same.estimate.median():.3f}", f"{covered:.0%} of {len(same)}"] if len(same) else ["", ""]
    return [f"{(null.pvalue < 0.05).mean():.0%} of {len(null)}", *cells], covered


def controls(size: Size) -> Iterator[Row]:
    if not (DATA / "controls").exists():
        return
    truth = pd.read_csv(DATA / "controls/truth.csv")[["exposure", "outcome", "category"]]
    truth = truth[truth.category != "established"].sample(frac=min(size.share, 1), random_state=size.seed)
    table, options = pd.read_csv(DATA / "controls/instruments.csv.gz").merge(truth), {"rho": 0, "seed": size.seed}
    yield Row(HEADING)
    for model in MODELS:
        found = {
            correct: mr.fit(table.drop(columns="category"), model, correct_selection=correct, **options).merge(truth)
            for correct in ([False] if model.needs.uncorrected else [False, True])
        }
        for term in ("causal", "single") if model.name == "pcmr" else ("causal",):
            rates = {correct: _rates(rows[rows.term == term]) for correct, rows in found.items()}
            cells = [cell for own, _ in rates.values() for cell in own] + [""] * 3 * (2 - len(rates))
            met = all(covered >= REQUIRED.get((model.name, correct), 0) for correct, (_, covered) in rates.items())
            yield Row(f"| {model.name}{f', {term}' * (model.name == 'pcmr')} | {' | '.join(cells)} |", met)
        if model.name == "pcmr":
            before, after = (
                (rows.query("category == 'same_trait' and term == 'causal'").pleiotropy_pvalue.dropna() < 0.05).mean()
                for rows in found.values()
            )
            text = f"| pcmr's pleiotropy test, on the same-trait pairs | {before:.0%} | | | {after:.0%} | | |"
            yield Row(text, after <= MOST_PLEIOTROPY)
    own = mr.fit(DATA / "controls/rerandomised.csv.gz", mr.RIVW(rerandomised=True), **options).merge(truth)
    yield Row(f"| rivw, on its own variants | {' | '.join(_rates(own)[0])} | | | |")
