"""The whole way from GWAS files to an instrument table."""

import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from torchmr.gwas.alleles import Policy, match
from torchmr.gwas.clump import IN_LD, clump
from torchmr.gwas.harmonise import Partners, Reasons, harmonise
from torchmr.gwas.lookup import Variants, candidates, refuse
from torchmr.gwas.panel import Panel
from torchmr.gwas.read import read_gwas
from torchmr.gwas.reference import PanelSource, find_proxies, random_variants, stand_ins
from torchmr.gwas.variants import completed

log = logging.getLogger("torchmr")
File = str | os.PathLike[str]


class Prepared(NamedTuple):
    instruments: pd.DataFrame
    background: pd.DataFrame | None


def prepare(
    studies: Mapping[str, File],
    panel: PanelSource,
    *,
    select: Sequence[File] | Mapping[str, File] | None = None,
    p: float = 5e-8,
    r2: float = 0.001,
    kb: float = 10_000,
    region: str | None = None,
    missing: Literal["drop", "distance"] = "drop",
    palindromes: Policy = "frequency",
    proxy_r2: float | None = None,
    background: int = 0,
    seed: int = 0,
    options: Mapping[str, Mapping[str, Any]] | None = None,
) -> Prepared:
    """Select and clump variants, look them up in every study, and harmonise them.

    Parameters
    ----------
    studies
        Files by the name that their columns get, the exposure first: {"exposure": ..., "outcome": ...}.
    select : files, or files by name, optional
        The GWAS to select from, jointly if there are several. By default the first study.
    region : optional
        A cis window, as "CHR:FROM-TO".
    proxy_r2 : optional
        Stand in for a variant that another study lacks with a proxy of at least this r².
    background : int
        How many random variants of the panel to draw for a background, before they are pruned for LD.
    options : optional
        For each study by name, arguments of `read_gwas` such as `columns`, `trait` or `cache`.

    The instruments include each candidate that was dropped, with its reason, except those in LD with a stronger one.
    """
    panel, (first, *others) = Panel.open(panel), studies

    own_names = {str(path): name for name, path in studies.items()}
    select = (
        select if isinstance(select, Mapping) else {own_names.get(str(path), str(path)): path for path in select or ()}
    )
    files = {**select, **studies}
    if unknown := set(options or {}) - set(files):
        raise ValueError(f"options has {unknown.pop()}, which is none of the studies: {', '.join(files)}.")
    if any(str(path) != str(files[name]) for name, path in select.items()):
        raise ValueError("A selection GWAS has the name of another study. Give it its own.")

    def read(name: str, **wanted: Any) -> pd.DataFrame:
        return read_gwas(files[name], **(options or {}).get(name, {}), **wanted)

    def look_up(name: str, *tables: pd.DataFrame | None) -> pd.DataFrame:
        wanted = pd.concat([table[["snp", "pos"]] for table in tables if table is not None])
        return completed(read(name, snps=wanted["snp"].dropna(), positions=wanted["pos"].dropna()), name, ())

    sources = [read(name, p=p, region=region) for name in select or [first]]
    selected, linked = choose(sources, panel, p, r2, kb, missing)
    if selected.empty:
        raise ValueError(f"No variant has a p up to {p:g}{f' in {region}' if region else ''}. Try a larger one.")
    log.info("%d candidates, of which %d are in LD with a stronger one.", len(selected) + linked, linked)
    random = random_variants(panel, background, seed) if background else None
    proxies = find_proxies(selected[selected["dropped"].isna()], panel, proxy_r2) if proxy_r2 else None
    own = look_up(first, selected, random) if select or background else selected
    found = {name: _checked(look_up(name, selected, random, proxies), panel) for name in others}

    exposure = _checked(from_exposure(selected, own, first), panel) if select else selected
    filled = {
        name: gwas if proxies is None else _filled(gwas, proxies, panel, palindromes) for name, gwas in found.items()
    }
    instruments = harmonise(exposure, filled, palindromes=palindromes, name=first)
    if random is None:
        return Prepared(instruments, None)
    chosen = own.iloc[np.unique(candidates(Variants(random), Variants(own)).right)]
    sample = harmonise(_checked(chosen, panel), found, palindromes=palindromes, name=first, quiet=True)
    return Prepared(instruments, sample[sample["dropped"].isna()].drop(columns="dropped").reset_index(drop=True))


def choose(
    sources: Sequence[pd.DataFrame], panel: Panel, p: float, r2: float, kb: float, missing: Literal["drop", "distance"]
) -> tuple[pd.DataFrame, int]:
    """The candidates, with their reasons, but for those in LD with a stronger one; and how many those are."""
    table = clump(sources, panel, p, r2, kb, keep_dropped=True, missing=missing)
    linked = table["dropped"].eq(IN_LD).to_numpy(bool, na_value=False)
    return table[~linked].drop(columns="index_snp").reset_index(drop=True), int(linked.sum())


def _filled(gwas: pd.DataFrame, proxies: pd.DataFrame, panel: Panel, palindromes: Policy) -> pd.DataFrame:
    """The study with stand-ins for the proxies' targets that it lacks."""
    present = candidates(Variants(panel.variants.iloc[proxies["target"]]), Variants(gwas)).left
    extra = stand_ins(proxies.drop(index=np.unique(present).tolist()), gwas, panel, palindromes)
    filled = pd.concat([gwas, extra], ignore_index=True)
    filled.attrs = gwas.attrs
    return filled


def from_exposure(selected: pd.DataFrame, exposure: pd.DataFrame, name: str) -> pd.DataFrame:
    """The exposure's own records of variants that another GWAS selected. Only their identity is taken from that."""
    ours, theirs, reasons = Variants(selected), Variants(exposure), Reasons(selected["dropped"])
    partners = Partners.find(ours, theirs, ("The selection GWAS", name))
    refuse(partners.troubles)
    partners.mark(reasons, name)
    found = match(ours.records.without_frequency(), theirs.records.take(partners.rows), "forward")
    reasons.mark((found.sign == 0) & ~found.exact, f"{name}: alleles do not match the selected variant's")
    table = exposure.drop(columns="trait", errors="ignore").reindex(partners.rows).reset_index(drop=True)
    return table.assign(snp=table["snp"].fillna(selected["snp"]), dropped=reasons.column().astype("string"))


def _checked(gwas: pd.DataFrame, panel: Panel) -> pd.DataFrame:
    panel.check_frequencies(gwas)
    return gwas
