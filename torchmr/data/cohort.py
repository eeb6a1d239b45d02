"""Individual-level data, and the cross-products that methods work from."""

import copy
import math
from collections.abc import Iterator
from os import PathLike
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from torchmr.data.arrays import as_tensor, check_indexes
from torchmr.data.pairs import Pairs

CHUNK = 4_000_000  # elements of the people's data that are held as float64 at once
MOST_VARIANTS = 10_000
LINKED_R2, LINKED_Z = 0.01, 6.0
COLLINEAR = 1e-10  # the share of a column's variance below which it counts as explained by the others


class Design(NamedTuple):
    """Where each kind of column is in the cross-products. The outcome is the last."""

    covariates: slice
    instruments: slice
    exposures: slice


class Cohort:
    """Genotypes, an exposure and an outcome measured in the same people.

    A person with a missing phenotype, covariate or group is left out. A missing genotype takes the variant's
    mean. `n_people`, `n_excluded` and `n_imputed` count them. Leading axes broadcast, as for several outcomes.

    Parameters
    ----------
    genotypes : [..., person, snp]
        Allele counts or dosages. NaN is missing, and so is a negative whole number among counts. They are not
        copied, and int8 takes an eighth of the memory of float64.
    exposure, outcome : [..., person]
    covariates : [..., person, covariate], optional
        An intercept is always included.
    group : [..., person], optional
        0 or 1, for the exposure-by-group interaction. It is also a covariate.
    snp : optional
        Variant names. By default a DataFrame's columns.
    effect_allele, other_allele : optional
        Each variant's counted allele, and its other one.
    """

    def __init__(
        self,
        genotypes: Any,
        exposure: Any,
        outcome: Any,
        covariates: Any = None,
        *,
        group: Any = None,
        snp: Any = None,
        effect_allele: Any = None,
        other_allele: Any = None,
        exposure_name: Any = None,
        outcome_name: Any = None,
    ) -> None:
        given = {
            "genotypes": genotypes,
            "exposure": exposure,
            "outcome": outcome,
            "covariates": covariates,
            "group": group,
        }
        given = {name: value for name, value in given.items() if value is not None}
        axes = {
            name: ("person", name) if name in ("genotypes", "covariates") and np.ndim(value) > 1 else ("person",)
            for name, value in given.items()
            if hasattr(value, "iloc")
        }
        check_indexes({name: given[name] for name in axes}, axes)
        device = next((value.device for value in given.values() if isinstance(value, Tensor)), torch.device("cpu"))
        self.genotypes = _genotypes(given.pop("genotypes"), device)
        self.columns = {name: as_tensor(name, value, device).clone() for name, value in given.items()}
        if covariates is not None and self.columns["covariates"].ndim == 1:
            self.columns["covariates"] = self.columns["covariates"][:, None]
        self.batch_shape = self._checked_shape()
        self._missing_below = -0.5 if _are_counts(self.genotypes) else -math.inf
        snp = getattr(genotypes, "columns", None) if snp is None else snp
        self.names = {"snp": snp, "exposure": exposure_name, "outcome": outcome_name}
        self.names |= {"effect_allele": effect_allele, "other_allele": other_allele}
        self._known: dict[bool, tuple[Tensor, Design]] = {}

    def _checked_shape(self) -> torch.Size:
        shapes = {"genotypes": self.genotypes.shape, **{name: value.shape for name, value in self.columns.items()}}
        found = "The shapes are: " + ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items()) + "."
        people = {name: shape[:-1] if name in ("genotypes", "covariates") else shape for name, shape in shapes.items()}
        if len({shape[-1:] for shape in people.values()}) > 1 or not people["genotypes"]:
            raise ValueError(f"genotypes must be [person, snp], and every input must have the same people. {found}")
        if self.genotypes.shape[-1] > MOST_VARIANTS:
            raise ValueError(f"A cohort takes up to {MOST_VARIANTS:,} variants. Choose the instruments first. {found}")
        group = self.columns.get("group")
        if group is not None and not ((group == 0) | (group == 1) | group.isnan()).all():
            raise ValueError("group must be 0 or 1. PLINK codes sex and case status as 1 and 2: subtract 1.")
        try:
            return torch.Size(np.broadcast_shapes(*(shape[:-1] for shape in people.values())))
        except ValueError:
            raise ValueError(f"The leading axes do not broadcast. {found}") from None

    @classmethod
    def from_plink(
        cls, prefix: str | PathLike[str], phenotypes: Any, exposure: str, outcome: str, **options: Any
    ) -> "Cohort":
        """Read PLINK bed files, and join a table of phenotypes on the sample id. See docs/cohorts.md."""
        from torchmr.io.plink import read_people  # the one place where data call on io, for this name's sake

        return cls(**read_people(prefix, phenotypes, exposure, outcome, MOST_VARIANTS, **options))

    @property
    def device(self) -> torch.device:
        return self.genotypes.device

    @property
    def dtype(self) -> torch.dtype:
        wide = torch.float64 in (self.columns["exposure"].dtype, self.columns["outcome"].dtype)
        return torch.float64 if wide else torch.float32

    def to(self, *args: Any, **kwargs: Any) -> Self:
        moved = copy.copy(self)
        moved.columns = {name: value.to(*args, **kwargs) for name, value in self.columns.items()}
        moved.genotypes, moved._known = self.genotypes.to(moved.columns["outcome"].device), {}
        return moved

    def __repr__(self) -> str:
        people, snps = self.genotypes.shape[-2:]
        return f"Cohort(batch={list(self.batch_shape)}, person={people}, snp={snps}, {self.device})"

    def _phenotypes(self) -> tuple[Tensor, Tensor]:
        """[..., person, column] of covariates, group, exposure and outcome; and who has them all."""
        parts = [self.columns["covariates"]] if "covariates" in self.columns else []
        parts += [self.columns[name][..., None] for name in ("group", "exposure", "outcome") if name in self.columns]
        table = torch.cat([part.double().expand(*self.batch_shape, -1, -1) for part in parts], -1)
        used = table.isfinite().all(-1, keepdim=True)
        return torch.where(used, table, 0.0), used

    @property
    def n_people(self) -> Tensor:
        return self._phenotypes()[1].sum((-2, -1))

    @property
    def n_excluded(self) -> Tensor:
        return self.genotypes.shape[-2] - self.n_people

    @property
    def n_imputed(self) -> Tensor:
        """The missing genotypes of the people used."""
        return self.n_people * self.genotypes.shape[-1] - self._genotype_totals()[1].sum((-2, -1)).long()

    def _dosages(self, used: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Runs of people, with their genotypes (0 where unusable) and which of those are usable."""
        length = max(1, CHUNK // max(1, self.batch_shape.numel() * self.genotypes.shape[-1]))
        for i, part in enumerate(self.genotypes.split(length, -2)):
            run = slice(i * length, (i + 1) * length)
            called = part.isfinite() & (part > self._missing_below) & used[..., run, :]
            yield run, torch.where(called, part, 0).double(), called

    def _genotype_totals(self) -> tuple[Tensor, Tensor]:
        totals = counts = self.genotypes.new_zeros((), dtype=torch.float64)
        for _, dosages, called in self._dosages(self._phenotypes()[1]):
            totals, counts = totals + dosages.sum(-2, keepdim=True), counts + called.sum(-2, keepdim=True)
        return totals, counts

    def rows(self, interaction: bool) -> Iterator[Tensor]:
        """Runs of people as [..., person, column], laid out as `products` says. Those left out are rows of 0."""
        table, used = self._phenotypes()
        group = table[..., -3:-2]
        table = _centred(table, used)
        totals, counts = self._genotype_totals()
        means = totals / counts.clamp(min=1)
        for run, dosages, called in self._dosages(used):
            instruments, own = (dosages - means).mul_(called), table[..., run, :]
            exposures = own[..., -2:-1]
            if interaction:
                instruments, exposures = (torch.cat([v, v * group[..., run, :]], -1) for v in (instruments, exposures))
            yield torch.cat([used[..., run, :], own[..., :-2], instruments, exposures, own[..., -1:]], -1)

    def products(self, interaction: bool = False) -> tuple[Tensor, Design]:
        """The columns' cross-products. They are computed once, unless a gradient is being recorded."""
        inputs = (self.genotypes, *self.columns.values())
        lasting = not any(value.requires_grad for value in inputs) and not torch.is_inference_mode_enabled()
        if lasting and interaction in self._known:
            return self._known[interaction]
        matrix = sum(
            (rows.mT @ rows for rows in self.rows(interaction)), self.genotypes.new_zeros((), dtype=torch.float64)
        )
        last, each = matrix.shape[-1] - 1, 2 if interaction else 1
        first = last - each * (self.genotypes.shape[-1] + 1)
        found = matrix, Design(slice(first), slice(first, last - each), slice(last - each, last))
        if lasting:
            self._known[interaction] = found
        return found

    def to_pairs(self, ld: bool | None = None) -> Pairs:
        """Each variant's regressions of both traits, with the covariates, and the variants' LD if they have any.

        The two traits come from the same people, so the result carries their errors' correlation as `rho`.
        By default `ld` is included when some r² exceeds both 0.01 and chance, so that it cannot be overlooked.
        """
        matrix, design = self.products()
        adjusted, _, rank = partial_out(matrix, design.covariates)
        n, gg = matrix[..., 0, 0, None], adjusted.diagonal(dim1=-2, dim2=-1)[..., design.instruments]
        df = n - rank[..., None] - 1
        usable = (gg > COLLINEAR * matrix.diagonal(dim1=-2, dim2=-1)[..., design.instruments]) & (df > 0)
        gg, df = torch.where(usable, gg, 1.0), df.clamp(min=1)
        x, y = (adjusted[..., design.instruments, column] / gg for column in (-2, -1))
        xx, yy, xy = (
            adjusted[..., a, b, None] - gg * p * q for a, b, p, q in ((-2, -2, x, x), (-1, -1, y, y), (-2, -1, x, y))
        )
        usable = usable & (xx > 0) & (yy > 0)
        xx, yy = torch.where(usable, xx, 1.0), torch.where(usable, yy, 1.0)
        columns = (x.masked_fill(~usable, math.nan), (xx / gg / df).sqrt(), y, (yy / gg / df).sqrt())
        linkage = adjusted[..., design.instruments, design.instruments] / (gg[..., None] * gg[..., None, :]).sqrt()
        rho = (xy / (xx * yy).sqrt()).masked_fill(~usable, 0.0).clamp(-1 + 1e-6, 1 - 1e-6)
        if ld is None:
            between = linkage.detach().triu(1).square() * (usable[..., None] & usable[..., None, :])
            ld = bool((between > (LINKED_Z**2 / n[..., None]).clamp(min=LINKED_R2)).any())
        pairs = Pairs(*columns, n_exposure=n, n_outcome=n, rho=rho, ld=linkage if ld else None, **self.names)
        return pairs.to(self.dtype)


def scaled_inverse(matrix: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """A generalised inverse and the rank, with collinearity judged against each column's original size."""
    scale = torch.where(sizes > 0, sizes, 1.0).detach().rsqrt()
    outer = scale[..., None] * scale[..., None, :]
    rank = torch.linalg.matrix_rank((matrix * outer).detach(), atol=COLLINEAR, rtol=0.0, hermitian=True)
    return torch.linalg.pinv(matrix * outer, atol=COLLINEAR, rtol=0.0, hermitian=True) * outer, rank


def partial_out(matrix: Tensor, columns: slice) -> tuple[Tensor, Tensor, Tensor]:
    """Cross-products of the residuals after regressing on some columns; the coefficients; and the columns' rank."""
    inverse, rank = scaled_inverse(matrix[..., columns, columns], matrix.diagonal(dim1=-2, dim2=-1)[..., columns])
    coefficients = inverse @ matrix[..., columns, :]
    return matrix - matrix[..., columns] @ coefficients, coefficients, rank


def _centred(table: Tensor, used: Tensor) -> Tensor:
    """Centring keeps digits in the cross-products. A constant column becomes exactly 0."""
    means = table.sum(-2, keepdim=True) / used.sum(-2, keepdim=True).clamp(min=1)
    centred = (table - means) * used
    return centred * (centred.abs().sum(-2, keepdim=True) > 1e-13 * table.abs().sum(-2, keepdim=True))


def _are_counts(genotypes: Tensor) -> bool:
    """Whether these are counts or dosages, among which a negative number is a code, or else standardised values."""
    outside, top = set[float](), 0.0
    for part in genotypes.detach().split(max(1, CHUNK // max(1, genotypes[..., :1, :].numel())), -2):
        values = part[((part < -0.01) | (part > 2.01)) & part.isfinite()].double()
        if (values != values.round()).any():
            return False
        outside, top = outside | set(values.unique().tolist()), max(top, float((part > 1).any()))
    if any(value > 0 for value in outside) or (-1 in outside and not top):
        listed = ", ".join(f"{value:g}" for value in sorted(outside)[:5])
        raise ValueError(
            f"Genotypes must count alleles from 0 to 2, with NaN or -9 for missing, but these hold {listed}."
        )
    return True


def _genotypes(values: Any, device: torch.device) -> Tensor:
    array = values.to_numpy() if hasattr(values, "iloc") else values
    if type(array) is np.ndarray and array.dtype.kind == "i":
        return torch.from_numpy(np.require(array, requirements=["C", "W"])).to(device)
    if isinstance(values, Tensor) and values.dtype != torch.bool:
        return values
    return as_tensor("genotypes", values, device)
