"""`torchmr ldsc`."""

from pathlib import Path
from typing import TYPE_CHECKING

from torchmr.cli.shared import Several, Switch, check_outputs, note, study_options

if TYPE_CHECKING:
    import pandas as pd


def ldsc(
    *files: str,
    ld: str | None = None,
    ld_scores: str | None = None,
    column: Several = (),
    read: Several = (),
    cache: Switch = False,
    out: Path | None = None,
    plot: Path | None = None,
    overwrite: Switch = False,
) -> None:
    """Estimate heritabilities, genetic correlations and sample overlap by LD score regression.

    Parameters
    ----------
    files
        Genome-wide GWAS, as paths, quoted globs or NAME=FILE.
    ld
        A reference panel to compute the LD scores from.
    ld_scores
        Instead, a folder or prefix of .l2.ldscore files, such as eur_w_ld_chr.
    column
        A column of every file, as ROLE=NAME, or of one study, as STUDY.ROLE=NAME.
    read
        STUDY.OPTION=VALUE as for torchmr prepare, such as bmi.n=681275.
    cache
        Keep Parquet copies of the files in the user's cache folder, for quick later runs.
    out
        Also write the table to this .csv, .tsv or .parquet file.
    plot
        Draw the correlations as a heat map, in this .png, .pdf or .svg file.
    overwrite
        Replace files that exist.
    """
    from torchmr.gwas.ldsc import ldsc as run
    from torchmr.io.export import check_destination, write_table

    check_outputs([out], map(Path, files), overwrite)
    if plot is not None:
        check_destination(plot, overwrite, (".png", ".pdf", ".svg"))
    named = [entry.partition("=")[0].rpartition(".")[0] for entry in (*column, *read)]
    table = run(files, ld_scores, ld=ld, options=study_options(dict.fromkeys(["", *named]), column, read), cache=cache)
    print(_text(table))
    if out is not None:
        write_table(table, out)
        note(f"Wrote {out}.")
    if plot is not None:
        from matplotlib.figure import Figure

        from torchmr.plot import correlations

        size = 3.5 + 0.45 * min(table["trait_a"].nunique(), 60)
        figure = Figure((size + 1, size), layout="constrained")
        correlations(table, ax=figure.subplots())
        figure.savefig(plot)
        note(f"Wrote {plot}.")


def _text(table: "pd.DataFrame") -> str:
    from torchmr.data.summary import NO_VALUE, number, printable

    table, alone = (
        table.assign(**{name: table[name].map(printable) for name in ("trait_a", "trait_b")}),
        table["n_snps"].notna(),
    )
    for name in ("h2", "intercept", "rg", "rho"):
        both = table[name].map(lambda value: number(value, 3)) + table[f"{name}_se"].map(
            lambda se: f" ({number(se, 2)})"
        )
        table[name] = both.where(table[name].notna(), NO_VALUE)
    table["rg_pvalue"] = table["rg_pvalue"].map(lambda p: number(p, 2))
    parts = [
        "Heritability on the observed scale, with standard errors:",
        table.loc[alone, ["trait_a", "n_snps", "h2", "intercept", "status"]]
        .rename(columns={"trait_a": "trait"})
        .to_string(index=False),
    ]
    if not alone.all():
        parts.append("\nGenetic correlation (rg), and the errors' correlation from sample overlap (rho):")
        parts.append(
            table.loc[~alone, ["trait_a", "trait_b", "rg", "rg_pvalue", "rho", "status"]].to_string(index=False)
        )
    return "\n".join(parts)
