"""From GWAS files to a scan and its report. It writes made-up files and the results under scan_example/."""

from pathlib import Path

import torchmr as mr

folder = Path("scan_example")
if not folder.exists():
    mr.simulate.files(folder, exposures=6, outcomes=4)  # exposure i acts on outcome i by 0.3

# Run this again, or after an interruption, and it does only what is missing.
table = mr.scan(folder / "exposure_*", folder / "outcome_*", folder / "panel", out=folder / "results", follow_up="lova")
print(table.query("pvalue_bh < 0.05")[["exposure", "outcome", "method", "estimate", "pvalue_bh"]])
print("Wrote", mr.write_report(folder / "results", folder / "report.html", overwrite=True))
