"""Decide from a header which format a file has, and which column plays which role."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from torchmr.data.table import TableError
from torchmr.data.vocabulary import is_unknown, names_context, names_genes, names_traits, plain
from torchmr.io.gwas.formats import FORMATS, HARMONISED, PLAIN, ROLES, TWO_SAMPLE, USUAL, VCF, VCF_FIELDS, Format

KNOWN = {name for names in USUAL.values() for name in names.split()} | {"a1", "a2", "ref", "alt", "allele1", "allele2"}
OF_THE_EFFECT = ("odds_ratio", "se", "ci_low", "ci_high", "ci", "z", "p", "neg_log10_p", "ln_p")


@dataclass
class Layout:
    format: Format
    columns: dict[str, str]  # role to the file's own name
    scale: str | None
    n: float | None = None  # from the header, for rows that have none
    numbered_alleles: bool = False  # 1, 2, 3, 4 for A, C, G, T
    sample: str | None = None  # a VCF's column
    notes: list[str] = field(default_factory=list)
    given: tuple[str, ...] = ()  # the roles that the user named
    groupings: list[str] = field(default_factory=list)  # other columns that may tell traits apart
    certain_groupings: list[str] = field(default_factory=list)  # those of them that do, wherever they differ
    case_share: float | None = None
    rival_alleles: list[str] = field(default_factory=list)  # unused columns whose names also mean the effect allele

    @property
    def trait_columns(self) -> list[str]:
        """Those whose cells together are a trait's name."""
        return [name for role, name in self.columns.items() if role.startswith("trait")]

    def __str__(self) -> str:
        taken = ", ".join(f"{role} = {name}" for role, name in self.columns.items())
        alleles = "; effect allele = ALT in the variant" if self.format.alleles_in_variant else ""
        return f"{self.format.name}; {taken}{alleles}"


def detect(
    names: Sequence[str],
    source: str,
    given: Mapping[str, str | None],
    side: str = "exposure",
    without: Format | None = None,
) -> Layout:
    """A harmonised table holds two studies, of which `side` is wanted. `without` is a format that is ruled out."""
    spelled = {plain(name): name for name in reversed(names)}

    def find(pattern: str) -> str | None:
        return next((spelled[name] for name in spelled if pattern and fnmatchcase(name, pattern)), None)

    def fits(each: Format) -> bool:
        explained = not each.only or set(spelled) <= {"", *each.signature.split(), *each.only.split()}
        return each is not without and explained and all(map(find, each.signature.split()))

    found = next(filter(fits, FORMATS))
    if found in TWO_SAMPLE.values() and fits(TWO_SAMPLE[side]):
        found = TWO_SAMPLE[side]
    if found is VCF:
        spelled = {name: own for name, own in spelled.items() if name in ("chrom", "pos", "id", "ref", "alt")}
        spelled |= {plain(name): name for name in VCF_FIELDS}
    choices = {role: usual.split() for role, usual in USUAL.items()}
    choices |= {role: own.split("|") for role, _, own in (entry.partition("=") for entry in found.columns.split())}
    suffix = plain(given.get("beta")).removeprefix("beta")
    if suffix.startswith("_") and f"se{suffix}" in spelled:
        choices = {role: _with_suffix(role, options, found.suffix, suffix) for role, options in choices.items()}
    prefix = plain(given.get("beta")).removesuffix("beta")
    if prefix.endswith("_") and (find(f"{prefix}se") or find(f"{prefix}sebeta")):
        choices = {role: _with_prefix(role, options, prefix) for role, options in choices.items()}
    columns = {
        role: name for role, options in choices.items() if (name := next(filter(None, map(find, options)), None))
    }

    for role, name in given.items():
        if role not in ROLES:
            raise ValueError(f"There is no column role {role!r}. The roles are: {', '.join(ROLES)}.")
        if name is not None and plain(name) not in spelled:
            raise TableError(f"{source} has no column {name}. Its columns are: {', '.join(names)}.")
    named = {role: spelled[plain(name)] for role, name in given.items() if name is not None}
    for role in {"beta", "odds_ratio", "z"} & set(named):
        if plain(named[role]) in f"{USUAL['se']} {USUAL['p']} {USUAL['eaf']}".split():
            raise TableError(f"{source}: {named[role]} is by its name no effect. If it is one, rename the column.")
    if "effect_allele" in named and named["effect_allele"] != columns.get("effect_allele"):
        # What the format said of the other allele and of the frequency was about its own effect allele.
        if columns.get("other_allele") == named["effect_allele"] and "effect_allele" in columns:
            columns["other_allele"] = columns["effect_allele"]
        for role in ("eaf", "allele_count") if "effect_allele" in columns else ():
            columns.pop(role, None)
        found = found._replace(alleles_in_variant=False)
    columns = {role: name for role, name in columns.items() if role not in given and name not in named.values()} | named
    if "effect_allele" in named and "other_allele" not in columns and "other_allele" not in given:
        twins = {"a1": "a2", "a2": "a1", "allele1": "allele2", "allele2": "allele1", "alt": "ref", "ref": "alt"}
        columns |= {"other_allele": twin} if (twin := find(twins.get(plain(named["effect_allele"]), ""))) else {}
    for role in {role for role, name in columns.items() if sum(plain(other) == plain(name) for other in names) > 1}:
        raise TableError(f"{source} has the column {columns[role]} more than once. Keep one of them.")
    _check(columns, found, names, source)

    certain, doubtful = list[str](), list[str]()
    if "trait" not in given and found is not VCF:
        uses = Counter(map(plain, names))
        unused = [name for name in names if name not in columns.values() and plain(name) and uses[plain(name)] == 1]
        if found in TWO_SAMPLE.values():
            own = "outcome" if found is TWO_SAMPLE["outcome"] else "exposure"
            certain = [name for name in unused if plain(name) == f"id_{own}"]
        else:
            certain = list(filter(names_traits, unused))
            doubtful = [*filter(names_genes, unused), *(filter(is_unknown, unused) if found is PLAIN else ())]
        if "trait" not in columns and certain:
            columns["trait"] = certain.pop(0)
    elif "trait" in columns and found is not VCF:  # a gene's tissues stay apart, however its column was found
        certain = [name for name in names if names_context(name) and name not in columns.values()]

    counts = [float(n) for name in names for n in re.findall(r"(?i)^FRQ_[AU]_(\d+)$", name)]
    scale = "log_odds" if found.name == "SAIGE" and "n_case" in columns else found.scale
    n = sum(counts) if 0 < len(counts) <= 2 else None
    layout = Layout(found, columns, scale, n, given=tuple(named), groupings=[*certain, *doubtful])
    layout.certain_groupings = certain
    if "effect_allele" not in given and found not in (HARMONISED, VCF, *TWO_SAMPLE.values()):
        rivals = filter(None, map(find, USUAL["effect_allele"].split()))
        layout.rival_alleles = [name for name in rivals if name not in columns.values()]
    return layout


def _with_suffix(role: str, options: list[str], usual: str, suffix: str) -> list[str]:
    """Naming beta_AFR brings its own error, p-value and frequency, and never another group's."""
    own = [name.removesuffix(usual) + suffix for name in options if name]
    if role in OF_THE_EFFECT:
        return own
    return own + [name for name in options if not (usual and name.endswith(usual))]


def _with_prefix(role: str, options: list[str], prefix: str) -> list[str]:
    """Naming one study of a meta-analysis, as in FINNGEN_beta, does likewise."""
    own = [prefix + name for name in [*USUAL.get(role, "").split(), *(["af_alt"] if role == "eaf" else [])]]
    return own if role in OF_THE_EFFECT else own + options


def _check(columns: Mapping[str, str], found: Format, names: Sequence[str], source: str) -> None:
    has = set(columns)
    if not has & {"beta", "odds_ratio", "z"}:
        role, problem = "beta", "no effect (beta, odds ratio or z)"
    elif not has & {"se", "z", "p", "neg_log10_p", "ln_p"} and not has >= {"ci_low", "ci_high"}:
        role, problem = "se", "no standard error, interval or p-value"
    elif not has & {"snp", "variant"} and not has >= {"chrom", "pos"}:
        role, problem = "snp", "no variant id, and no chromosome and position"
    elif "effect_allele" not in has and not found.alleles_in_variant:
        role, problem = "effect_allele", "a header that does not say which allele the effect is for"
    else:
        return
    raise TableError(
        f"{source} has {problem}. Its columns are: {', '.join(name[:40] for name in names[:60])}. "
        f"Check the study's notes, and name the column with columns={{'{role}': NAME}}, "
        f"or on the command line --column {role}=NAME."
    )
