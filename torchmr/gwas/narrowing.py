"""Where each exposure's variants may lie: in its region or its gene's window, and outside what is excluded."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import pandas as pd

from torchmr import defaults
from torchmr.gwas.alleles import Policy, Records, match
from torchmr.gwas.cis import Window
from torchmr.gwas.context import Context
from torchmr.gwas.reading import Member, Reader
from torchmr.io.gwas.read import narrowed
from torchmr.io.studies import Study, parse_region


def spans_of(studies: Sequence[Study], reader: Reader, context: Context) -> tuple[tuple[int, int], ...]:
    """The positions that the studies' regions may cover, as far as is known before they are read."""
    windows, genes = {parse_region(study.region) for study in studies}, context.genes
    for study in studies:
        if genes is None or study.region:
            continue
        if study.trait is None and reader.has_traits(study):
            windows |= {genes.around(body) for body in genes.bodies.values() if body}
        with suppress(LookupError):
            windows.add(genes.around(_body(context, study.name, study.trait)))
    return tuple(sorted(window[1:] for window in windows if window))


def _body(context: Context, name: str, trait: str | None) -> Window:
    assert context.genes is not None
    with suppress(LookupError):
        return context.genes.body(trait or name)
    return context.genes.body(name)


def placed(members: list[Member], context: Context) -> list[Member]:
    """A study's traits, each with its gene's window as its region, unless it has a region of its own."""
    if context.genes is None:
        return members
    found, bodies, tables = list[Member](), list[Window](), list[pd.DataFrame]()
    for member in members:
        if member.study.region is None:
            try:
                body = _body(context, member.name, member.study.trait or member.identity[1])
            except LookupError as error:
                member = member._replace(gwas=member.gwas[:0], reason=str(error))
            else:
                bodies.append(body)
                tables.append(member.gwas)
                chrom, start, end = context.genes.around(body)
                member = member._replace(study=replace(member.study, region=f"{chrom}:{start}-{end}"))
        found.append(member)
    if len(found) > 1 and all(member.reason for member in found):
        raise ValueError(f"None of the traits of {found[0].study.file} has a gene. {found[0].reason}")
    context.genes.check_build(bodies, tables, -math.log10(defaults.P))
    return found


def allowed(member: Member, context: Context, region: str | None = None) -> Member:
    """With its rows that may be chosen as its `candidates`."""
    rows = narrowed(member.gwas, parse_region(member.study.region or region))
    if not context.settings.exclude:
        return member._replace(candidates=rows)
    excluded = context.excluded.covers(rows)
    return member._replace(candidates=rows[~excluded], excluded=int(excluded.sum()))


def orientable(candidates: pd.DataFrame, p: float, policy: Policy) -> pd.DataFrame:
    """A gene's strong variants without those that no outcome could be aligned to, so that the next best one leads."""
    strong = candidates[candidates["neg_log10_p"].to_numpy() >= -math.log10(p)]
    records = Records.of(strong)
    usable = match(records, records, policy).sign != 0
    return strong[usable] if usable.any() else strong
