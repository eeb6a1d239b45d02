"""The settings that decide which variants the pipeline gives, in a form that JSON holds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torchmr import defaults
from torchmr.data.declarations import INSTRUMENTS, Needs, Selection
from torchmr.data.options import between, one_of, seed_number, whole_number
from torchmr.gwas.excluding import exclusions
from torchmr.io.studies import File, absolute


@dataclass(frozen=True)
class Settings:
    p: float | None  # None takes instruments as they are given
    r2: float
    kb: float
    missing: Any
    palindromes: Any
    proxy_r2: float | None
    seed: int
    sets: list[dict[str, Any]]  # each has a name, a p, an eta, and whether it is a region and gets its LD and LD scores
    background: int  # how many variants are drawn
    backgrounds: list[str]  # their kinds
    select: list[dict[str, Any]]  # the studies to select from, if not the exposure's own
    joint: bool  # whether the exposures are one problem
    grouped: bool  # whether the outcomes are
    overlap: bool  # whether it is estimated
    unpruned: int  # how many variants an unpruned background has
    genes: str | None  # the file that places each exposure's cis window
    window: float  # in kb, on each side of the gene
    exclude: list[str]

    @classmethod
    def make(
        cls,
        needs: Sequence[Needs],
        has_panel: bool,
        *,
        p: float | None,
        r2: float,
        kb: float,
        missing: str,
        palindromes: str,
        proxy_r2: float | None,
        background: int | None,
        seed: int,
        select: list[dict[str, Any]],
        joint: bool,
        grouped: bool,
        ld_matrix: bool = False,
        overlap_stated: bool = False,
        genes: File | None = None,
        window: float | None = None,
        exclude: File | Sequence[File] = (),
    ) -> "Settings":
        """Checked settings that give each method what it needs. By default, there is a background if one is used."""
        p = defaults.P if p is None and has_panel else p
        p = None if p is None else between("p", p, 1e-320, 1, ends=True)
        if genes is None and window is not None:
            raise ValueError("A window lies around a gene. Give the genes' positions with --genes.")
        if genes is not None and joint:
            raise ValueError("Exposures that are fitted together cannot each have a gene's window. Give --region.")
        if genes is not None and has_panel and proxy_r2 is None:  # a gene often has only the one instrument
            proxy_r2 = defaults.CIS_PROXY_R2
        needs, sets = needs or [Needs(overlap=True)], dict[str, dict[str, Any]]()
        for each in sorted(needs, key=lambda each: each.variant_set != INSTRUMENTS):
            own = {"p": each.p or p, "eta": each.eta, "region": each.region, "ld": each.requires_ld}
            sets.setdefault(each.variant_set, own | {"ld_scores": False})["ld_scores"] |= (
                "ld_score" in each.optional_columns
            )
        scored = any(each["ld_scores"] for each in sets.values())
        overlap = has_panel and (scored or (any(each.overlap for each in needs) and not overlap_stated))
        if any(each.eta for each in needs) and (select or not has_panel):
            raise ValueError("Rerandomised instruments are chosen from the exposure's own GWAS, with a panel (--ld).")
        next(iter(sets.values()))["ld"] |= ld_matrix
        r2, kb = between("r2", r2, 0, 1, ends=True), between("kb", kb, 0, math.inf)
        if has_panel and not Selection("exposure", p, r2, kb).independent:
            sets = {name: each | {"ld": each["ld"] or not each["region"]} for name, each in sets.items()}
        kinds: list[str] = sorted({each.background for each in needs if each.background})
        unpruned = defaults.UNPRUNED_VARIANTS if background is None else background
        if background is None:
            background = defaults.BACKGROUND_VARIANTS if kinds and has_panel else 0
        if not has_panel:
            wants = {
                "Proxies need": proxy_r2 is not None,
                "A background needs": bool(background),
                "LD needs": any(each["ld"] for each in sets.values()),
                "Clumping needs": (r2, kb, missing) != (defaults.R2, defaults.KB, defaults.MISSING),
            }
            for what in filter(wants.get, wants):
                raise ValueError(f"{what} a reference panel. Give one with --ld.")
        return cls(
            p,
            r2,
            kb,
            one_of("missing", missing, "drop", "distance"),
            one_of("palindromes", palindromes, "frequency", "forward", "drop"),
            None if proxy_r2 is None else between("proxy_r2", proxy_r2, 0.1, 1, ends=True),
            seed_number(seed),
            [{"name": name, **each} for name, each in sets.items()],
            whole_number("background", background, 1, 10**6, or_zero=True),
            (kinds or ["pruned"]) if background else [],
            select,
            joint,
            grouped,
            overlap,
            unpruned if background and "unpruned" in kinds else 0,
            None if genes is None else absolute(genes),
            between("window", defaults.CIS_KB if window is None else window, 0, 10_000, ends=True),
            exclusions(exclude),
        )
