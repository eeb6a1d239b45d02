"""MR-Egger regression."""

from collections.abc import Mapping
from typing import Any

from torchmr.data.batch import Batch
from torchmr.data.block import Block
from torchmr.data.declarations import Needs, Shows
from torchmr.data.summary import Row, number, probability
from torchmr.engine.fitter import Fit, Job, Runs
from torchmr.engine.method import Method
from torchmr.engine.regression import block_sums, line_with_intercept
from torchmr.engine.strength import flag_diluted, i2_gx, mean_f
from torchmr.engine.terms import blank, heterogeneity, p_columns, spread_df, t_term
from torchmr.inference.tails import normal_log_p, t_log_p


class Egger(Method):
    """Regress the outcome effects on the exposure effects, for the exposure-raising alleles, with an intercept.

    It allows pleiotropy with a mean other than 0, if that is independent of the variants' strength (InSIDE), and
    needs three variants. One with an exposure effect of exactly 0 has no such allele, and is left out. With
    `Pairs(ld=...)` it is generalised least squares. See docs/classical.md.
    """

    name = "egger"
    assumes = "direct effects are independent of the variants' strength"
    paper = (
        "Bowden, Davey Smith and Burgess (2015). Mendelian randomization with invalid instruments: effect "
        "estimation and bias detection through Egger regression. International Journal of Epidemiology."
    )
    needs = Needs(ld="optional")
    shows = Shows(intercept="intercept")
    runs = Runs(closed_form=True, shares_blocks=True, reweighted_by="weights")

    def __init__(self) -> None:
        super().__init__()

    def min_snps(self, data: Batch) -> int:
        return 3

    def fit_block(self, block: Block, job: Job) -> Fit:
        (x, sx, _, sy), linked = block.pair(), "ld" in block
        line = line_with_intercept(block, lambda: job.once("sums", lambda: block_sums(block))[0])
        z_intercept = line.intercept / line.intercept_se
        # TwoSampleMR refers to t. Only MendelianRandomization has the correlated form, and it refers to the normal.
        df = spread_df(line.df, line.q / line.df) if linked else line.df
        columns = t_term(line.slope, line.se, df)
        columns |= {"intercept": line.intercept, "intercept_se": line.intercept_se}
        columns |= p_columns(normal_log_p(z_intercept) if df is None else t_log_p(z_intercept, df), "intercept_")
        columns |= heterogeneity(line.q, line.df, line.slope, block)
        columns["i2_gx"] = i2_gx(x, sx, sy, line.oriented, block["used_outcome"])
        status = flag_diluted(mean_f(block), line.slope, line.se, line.status) if linked else line.status
        term = blank(columns, line.status != 0) | {"status": status}
        return Fit({"causal": term}, left_out=block["n_snps"] - line.n.long())

    @staticmethod
    def describe(rows: Mapping[Any, Row]) -> list[str]:
        row = rows["causal"]
        diluted = " Below 0.9, the slope is diluted towards 0." if row["i2_gx"] < 0.9 else ""
        return [
            f"intercept {number(row['intercept'], 3)} (se {number(row['intercept_se'], 3)}), p = "
            f"{probability(row, 'intercept_')}; I2GX = {row['i2_gx']:.2f}.{diluted}"
        ]
