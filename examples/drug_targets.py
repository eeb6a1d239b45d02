"""Every gene of a QTL file against two diseases. It writes made-up files and the results under target_example/."""

from pathlib import Path

import torchmr as mr

folder = Path("target_example")
if not folder.exists():
    mr.simulate.cis(folder, genes=12, outcomes=2)  # a third act on each disease, and a third only lie near its variant

table = mr.scan(
    folder / "qtl.tsv",
    folder / "disease_*",
    folder / "panel",
    genes=folder / "genes.bed",
    exclude="MHC",
    methods="ivw",
    follow_up=["coloc", "smr"],
    options={"exposure": {"scale": "linear"}, "outcome": {"scale": "linear"}},
    out=folder / "results",
)
columns = ["estimate", "pvalue_bh", "pp_h4", "verdict", "heidi_pvalue"]
print(table.groupby(["exposure", "outcome"])[columns].first().query("pvalue_bh < 0.05"))
print("Wrote", mr.write_report(folder / "results", folder / "report.html", overwrite=True))
