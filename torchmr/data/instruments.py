"""From the rows of an instrument table to pairs: which rows belong together, and which are left out."""

from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch

from torchmr.data.block import LARGEST, SMALLEST_SE
from torchmr.data.columns import LABELS, PAIRS, RECORDED, VARIANT_LABELS, overlap_names
from torchmr.data.labels import Labels
from torchmr.data.odds import are_odds
from torchmr.data.ragged import Rows, VariantRows
from torchmr.data.repeats import repeats
from torchmr.data.table import FALSE, MISSING, Table, TableError, canonical

SUMMARY_ROWS = ("total", "grand total", "sum", "mean", "average", "all")
SPELLED_PLACE = r"^(?:chr)?(?P<chrom>\d\d?|X)[:_](?P<pos>\d+)(?:[:_]|$)"
MARKED = "marked as dropped"
# The reason on a row that holds no variant, and only says that its pair exists.
NO_VARIANTS = "the pair has no variants"


class Instruments:
    """The rows of a table with `beta_<trait>` and `se_<trait>` columns. The last `outcomes` are outcome studies."""

    def __init__(self, table: Table, traits: list[str], outcomes: int = 1) -> None:
        self.table, self.traits, self.outcomes = table, [canonical(trait) for trait in traits], outcomes
        names = [canonical(f"{kind}_{trait}") for trait in traits for kind in ("beta", "se")]
        table.require(names)
        self._values = {name: table.numbers(name) for name in names}
        self._used = np.ones(len(table.frame), dtype=bool)
        self._reasons: dict[str, int] = {}
        self._why = np.full(len(table.frame), -1, dtype=np.int8)  # a place in `_reasons`
        sides = {side: self._trait(side) for side in ("exposure", "outcome")}
        for side in filter(self._is_named, sides):
            self._check_spelling(side, sides[side])
        self._used = self._rows_present(sides)
        self._leave_out(table.commented(), "commented out with #")
        present = self._used.copy()
        if not present.any():
            raise TableError(f"{table.source} has no rows.")
        key = sides["exposure"].codes * len(sides["outcome"].names) + sides["outcome"].codes
        self._pair = pair = np.full(len(key), -1)
        pair[present], keys = pd.factorize(key[present])
        codes = dict(zip(sides, np.divmod(keys, len(sides["outcome"].names)), strict=True))
        self.labels = {side: Labels(codes[side], sides[side].names) for side in sides if self._is_named(side)}
        self.labels = {side: Labels.of([side]) for side in sides} | self.labels

        if "dropped" in table:
            present &= ~table.among("dropped", [NO_VARIANTS])
            self._used &= present
        self._present = present
        self._leave_out_unusable()
        self._check_alleles()
        self._check_odds(len(keys))
        snp = self._variants()
        if snp is not None:
            self._leave_out(np.append(snp.names.str.lower().isin(SUMMARY_ROWS), False)[snp.codes], "a summary row")
            self._leave_out_repeats(pair, snp)
        self._order = np.flatnonzero(self._used)
        self._order = self._order[np.argsort(pair[self._order], kind="stable")]
        if snp is not None:
            self.labels["snp"] = Labels(snp.codes[self._order], snp.names)
        sizes = np.bincount(pair[self._order], minlength=len(keys))
        dropped = np.bincount(pair[present], minlength=len(keys)) - sizes
        self.rows = Rows(torch.from_numpy(sizes), torch.from_numpy(dropped), self._reasons)

    def usable(self) -> VariantRows:
        order, labels = self._order, dict(self.labels)
        numbers = {name: values[order] for name, values in (self._values | self._annotations()).items()}
        for name, (codes, names) in self._variant_texts().items():
            labels.setdefault(name, Labels(codes[order], names))
        scales = self.scales()
        return VariantRows(self.rows, numbers, labels | pair_scales(scales, self.outcomes), shared_scales(scales))

    def scales(self) -> dict[str, Labels]:
        """Each trait's scale in each pair, as the pair's first row that states one has it."""
        scales = {}
        for place, trait in enumerate(self.traits):
            names = [f"scale_{trait}", f"units_{trait}"]
            if place >= len(self.traits) - self.outcomes:
                names += ["scale_outcome", "units_outcome"]
            per_pair = np.full(len(self.rows.sizes), -1)
            words: pd.Index = pd.Index([], dtype=str)
            if found := self.table.first_of(names):
                codes, words = self.table.codes(found)
                stating = np.flatnonzero((codes >= 0) & (self._pair >= 0))[::-1]
                merged, words = pd.factorize(words.map(canonical))
                per_pair[self._pair[stating]] = merged[codes[stating]]
            if (logistic := (per_pair < 0) & self._has_logistic_errors(trait)).any():
                words = words if "log_odds" in words else words.append(pd.Index(["log_odds"]))
                per_pair[logistic] = words.get_loc("log_odds")
            scales[trait] = Labels(per_pair, words)
        return scales

    def _has_logistic_errors(self, trait: str) -> np.ndarray:
        """The pairs with cases and controls, most of whose errors are too large for a linear model of them."""
        pairs, names = len(self.rows.sizes), [f"{kind}_{trait}" for kind in ("ncase", "ncontrol", "se")]
        if all(name in self.table for name in names):
            with suppress(TableError):
                cases, controls, se = (self.table.numbers(name)[self._pair >= 0] for name in names)
                # A logistic variance times this effective size is 1/(2·maf·(1 − maf)), so at least 2.
                large = se**2 * cases * controls > 1.5 * (cases + controls)
                return np.bincount(self._pair[self._pair >= 0], 2.0 * large - 1, pairs) > 0
        return np.zeros(pairs, dtype=bool)

    def _annotations(self) -> dict[str, np.ndarray]:
        table, numbers = self.table, {}
        # Most methods never read these, so a column that holds other things is as if it were absent.
        doubtful = {f"{kind}_{trait}": () for trait in self.traits for kind in ("n", "eaf", "prevalence")}
        for name, spellings in (doubtful | {"pos": PAIRS["pos"].spellings}).items():
            if found := table.first_of([name, *spellings]):
                with suppress(TableError):
                    numbers[name] = table.numbers(found, whole=name == "pos")
        if "pos" not in numbers and self._spelled_places is not None:
            numbers["pos"] = self._spelled_places["pos"].to_numpy(float, na_value=np.nan)
        overlaps = ["rho", *overlap_names(self.traits).values()]
        for name in ("n_exposure", "n_outcome", "rho_se", "ld_score", *overlaps, *RECORDED):
            if name in table and name not in numbers:
                numbers[name] = table.numbers(name)
        if self.traits[0] == "exposure" and "z_from_p" not in numbers and (z := self._z_from_p()) is not None:
            numbers["z_from_p"] = z
        for name in set(overlaps) & set(numbers):
            empty = np.isnan(numbers[name])
            if (gaps := self._used & empty & np.isin(self._pair, self._pair[self._used & ~empty])).any():
                raise table.error(name, int(gaps.argmax()), "is missing. Give it in all of a pair's rows, or in none.")
        return numbers

    def _z_from_p(self) -> np.ndarray | None:
        with suppress(TableError), np.errstate(all="ignore"):
            if found := self.table.first_of(f"{name}_exposure" for name in ("pval", "p", "pvalue")):
                p = self.table.numbers(found, bounds=True)
            elif "neg_log10_p_exposure" in self.table and "selection_z" not in self.table:
                p = 10 ** -self.table.numbers("neg_log10_p_exposure")
            else:
                return None
            return -torch.special.ndtri(torch.tensor(p / 2, device="cpu")).numpy()
        return None

    def _variant_texts(self) -> dict[str, tuple[np.ndarray, pd.Index]]:
        texts = {}
        for name in VARIANT_LABELS:
            if found := self.table.first_of([name, *LABELS[name].spellings]):
                with suppress(TableError):
                    texts[name] = self.table.codes(found)
        if "chrom" not in texts and self._spelled_places is not None:
            texts["chrom"] = pd.factorize(self._spelled_places["chrom"])
        return texts

    @cached_property
    def _spelled_places(self) -> pd.DataFrame | None:
        """Each row's place, if its variants have names such as 1:1000000:A:G."""
        if "snp" not in self.table:
            return None
        codes, names = self.table.codes("snp")
        if not names[:100].str.contains(r"\d[:_]\d|^(?:chr)?X[:_]").any():
            return None
        places = pd.Series(names).str.extract(SPELLED_PLACE)
        return places.reindex(codes) if places["pos"].notna().any() else None

    def tidy(self) -> pd.DataFrame:
        """Every pair's rows under the standard names, each with its `pair` and any reason that it is `dropped`."""
        table, rows = self.table, np.flatnonzero(self._present)
        rows = rows[np.argsort(self._pair[rows], kind="stable")]
        columns: dict[str, Any] = {"pair": self._pair[rows]}
        for name, (codes, names) in self._variant_texts().items():
            columns[name] = pd.Categorical.from_codes(codes[rows], names)
        columns |= {name: values[rows] for name, values in (self._values | self._annotations()).items()}
        for trait, scale in self.scales().items():
            if len(scale.names):
                columns[f"scale_{trait}"] = pd.Categorical.from_codes(scale.codes[columns["pair"]], scale.names)
        why, texts = self._why[rows].astype(np.int64), list(self._reasons)
        if MARKED in texts:  # the table's own reasons say more
            (codes, own), marked = table.codes("dropped"), why == texts.index(MARKED)
            why[marked], texts = len(texts) + codes[rows][marked], [*texts, *own]
        places, distinct = pd.factorize(pd.Index(texts, dtype=str))
        return pd.DataFrame(
            columns | {"dropped": pd.Categorical.from_codes(np.append(places, -1)[why], distinct)}, copy=False
        )

    def _is_named(self, side: str) -> bool:
        return side in self.table or f"id_{side}" in self.table

    def _trait(self, side: str) -> Labels:
        """Each row's exposure or outcome. TwoSampleMR tells studies apart by id; their names may repeat."""
        found = [Labels(*self.table.codes(name)) for name in (side, f"id_{side}") if name in self.table]
        if len(found) < 2:
            return found[0] if found else Labels(np.zeros(len(self._used), dtype=np.int64), pd.Index([side]))
        name, study = found
        codes, keys = pd.factorize((name.codes + 1) * (len(study.names) + 1) + study.codes + 1)
        name_codes, study_codes = np.divmod(keys, len(study.names) + 1)
        names, ids = name.names.insert(0, "")[name_codes], study.names.insert(0, "")[study_codes]
        shown = names.where(~names.duplicated(keep=False), names + " (" + ids + ")").where(names != "", ids)
        return Labels(np.where(keys[codes] == 0, -1, codes), shown)

    def _check_spelling(self, side: str, labels: Labels) -> None:
        """One trait spelled in two ways would be split into two pairs, each with some of its variants."""
        first_rows = np.flatnonzero(~pd.Index(labels.codes).duplicated() & (labels.codes >= 0))
        columns = [name for name in (f"id_{side}", side) if name in self.table]
        if all(self.table.cells(name).dtype.kind in "iu" for name in columns):
            return
        spelled = pd.DataFrame({name: self.table.cells(name).iloc[first_rows].astype(str) for name in columns})
        plain = spelled.apply(lambda cells: cells.str.normalize("NFKC").str.casefold().str.strip(" ."))
        if len(spelled) and plain.duplicated().any():
            row = int(first_rows[plain.duplicated().argmax()])
            column = next((name for name in columns if plain[name].nunique() < spelled[name].nunique()), side)
            problem = f"is almost another {side}'s name. Spell them alike if they are one trait, or tell them apart."
            raise self.table.error(column, row, problem)

    def _rows_present(self, sides: dict[str, Labels]) -> np.ndarray:
        """Rows without any number or name are spacers. Any other row must say which pair it belongs to."""
        present = np.zeros(len(self._used), dtype=bool)
        for values in self._values.values():
            present |= ~np.isnan(values)
        named = [side for side in sides if self._is_named(side)]
        for side in named:
            codes, names = sides[side].codes, sides[side].names
            # R writes a missing name as NA. As the only name it may be a trait, such as sodium.
            nameless = present & np.append((names == "NA") & (len(names) > 1), True)[codes]
            if nameless.any():
                column = side if side in self.table else f"id_{side}"
                raise self.table.error(column, int(nameless.argmax()), f"is missing. Name the {side} in every row.")
        if named:
            return present | np.logical_and.reduce([sides[side].codes >= 0 for side in named])
        return present | (self.table.codes("snp")[0] >= 0) if "snp" in self.table and not present.all() else present

    def _leave_out(self, rows: np.ndarray, reason: str) -> None:
        count = int(np.count_nonzero(rows & self._used))
        if count:
            self._reasons[reason] = self._reasons.get(reason, 0) + count
            self._why[rows & self._used] = list(self._reasons).index(reason)
            self._used &= ~rows

    def _leave_out_unusable(self) -> None:
        if "dropped" in self.table:
            self._leave_out(~self.table.among("dropped", MISSING + FALSE), MARKED)
        if "mr_keep" in self.table:
            self._leave_out(~self.table.flags("mr_keep"), "mr_keep is FALSE")
        for name, values in self._values.items():
            self._leave_out(~(np.abs(values) < LARGEST), f"{name} is missing or infinite")
            if name.startswith("se"):
                self._leave_out(values <= SMALLEST_SE, f"{name} is not positive")

    def _check_alleles(self) -> None:
        """Effects of different alleles would turn the sign of a variant's evidence around."""
        columns = ("effect_allele_exposure", "effect_allele_outcome")
        if all(name in self.table for name in columns):
            first, second = (self.table.codes(name) for name in columns)
            codes, names = pd.factorize(first[1].append(second[1]).str.upper())
            codes = np.where(pd.Index(names).str.lower().isin(MISSING)[codes], -1, codes)
            a = np.append(codes[: len(first[1])], -1)[first[0]]
            b = np.append(codes[len(first[1]) :], -1)[second[0]]
            differ = self._used & (a != b) & (a >= 0) & (b >= 0)
            if differ.any():
                problem = "is not the exposure's effect allele. Harmonise the table first."
                raise self.table.error(columns[1], int(differ.argmax()), problem)

    def _check_odds(self, pairs: int) -> None:
        for trait in self.traits:
            beta, se = self._values[f"beta_{trait}"], self._values[f"se_{trait}"]
            near_one = self._used & (beta > 0.5)
            if near_one.any() and f"scale_{trait}" in self.table:
                near_one &= ~self.table.among(f"scale_{trait}", ("linear", "standardised"))
            if not near_one.any():
                continue
            sizes, near = (np.bincount(self._pair[rows], minlength=pairs) for rows in (self._used, near_one))
            rows = np.flatnonzero(self._used & (near > 0.8 * sizes)[self._pair])
            p = np.full(len(beta), np.nan)
            if len(rows) and (found := self.table.first_of(f"{name}_{trait}" for name in ("pval", "p", "pvalue"))):
                with suppress(TableError):
                    p = self.table.numbers(found, bounds=True)
            # All such pairs at once, and the largest few by themselves.
            largest = pd.Series(self._pair[rows]).value_counts().index[:20]
            for own in [rows, *(rows[self._pair[rows] == pair] for pair in largest)] if len(rows) else ():
                if are_odds(beta[own], se[own], p[own]):
                    problem = (
                        "and the others of its pair look like odds ratios. Give their logarithms, with the standard "
                        f"errors of those. If they are not odds ratios, a column pval_{trait} will show it, or "
                        f"--read {trait}.scale=linear will say so."
                    )
                    raise self.table.error(f"beta_{trait}", int(own[0]), problem)

    def _variants(self) -> Labels | None:
        if "snp" not in self.table:
            return None
        codes, names = self.table.codes("snp")
        if (unnamed := names.str.lower().isin(MISSING)).any():
            codes = np.where(np.append(unnamed, True)[codes], -1, codes)
        return Labels(codes, names)

    def _leave_out_repeats(self, pair: np.ndarray, snp: Labels) -> None:
        rows = np.flatnonzero(self._used & (snp.codes >= 0))
        keys = pair[rows] * len(snp.names) + snp.codes[rows]
        found = repeats(keys, lambda places: [values[rows[places]] for values in self._values.values()])
        for places, reason in zip(found, ("the variant's rows disagree", "a copy of another row"), strict=True):
            if len(places):
                self._leave_out(np.bincount(rows[places], minlength=len(self._used)) > 0, reason)


def pair_scales(scales: dict[str, Labels], outcomes: int) -> dict[str, Labels]:
    """The labels `exposure_scale` and `outcome_scale`, from each study's scales. Studies of one side must agree."""
    studies, labels = list(scales.values()), {}
    for side, (first, *others) in {"exposure": studies[:-outcomes], "outcome": studies[-outcomes:]}.items():
        codes = first.codes
        for other in others:
            theirs = np.append(first.names.get_indexer(other.names), -1)[other.codes]
            codes = np.where(codes == theirs, codes, -1)
        if (codes >= 0).any():
            labels[f"{side}_scale"] = Labels(codes, first.names)
    return labels


def shared_scales(scales: dict[str, Labels]) -> dict[str, str | None]:
    """Each study's scale, where all pairs have the same."""
    shared: dict[str, str | None] = {}
    for study, scale in scales.items():
        codes = np.unique(scale.codes)
        shared[study] = scale.names[codes[0]] if len(codes) == 1 and codes[0] >= 0 else None
    return shared
