"""A Bayesian method's result: its draws, and any function of its effects."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmr.data.result import Result, Term
from torchmr.engine.bayes.posterior import Quantities, from_draws, from_normal
from torchmr.engine.terms import Columns
from torchmr.inference.resample import quantiles


class PosteriorResult(Result):
    """Also has `effects` [..., effect], their `covariance`, and under HMC each pair's draws."""

    def draws(self, *index: int) -> dict[str, Tensor]:
        """One pair's draws by parameter, as [chain, draw, ...]. Pairs differ in their number of draws."""
        shape = self.data.batch_shape
        if not index and shape.numel() != 1:
            raise ValueError(f"Say which pair of the batch {list(shape)} you want, as in draws(0).")
        place = int(np.arange(shape.numel()).reshape(shape)[index]) if index else 0
        if place not in self.chains:
            raise ValueError(
                "This pair has no draws. They need inference='hmc', brief=False and a pair that was fitted."
            )
        return self.chains[place]

    def to_arviz(self, *index: int) -> Any:
        """One pair's draws as ArviZ data. It needs the `arviz` extra."""
        import arviz

        posterior = {name: values.cpu().numpy() for name, values in self.draws(*index).items()}
        dims, coords = self._axes()
        # ArviZ 1 takes the groups as one mapping, and earlier releases take each by keyword.
        if int(arviz.__version__.split(".")[0]) >= 1:
            return arviz.from_dict({"posterior": posterior}, dims=dims, coords=coords)
        return arviz.from_dict(posterior=posterior, dims=dims, coords=coords)

    def _axes(self) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
        raise NotImplementedError

    def _drawn_effects(self, draws: Columns) -> Tensor:
        raise NotImplementedError

    def derive(self, term: Term, quantity: Quantities, *, median: bool = False) -> Result:
        """A function from effects [..., effect] to [...] as a result of its own, with an interval.

        HMC applies it to every draw, and Laplace inference uses the delta method. With `median`, HMC reports
        the posterior median, as suits a ratio.
        """
        shape, size = self.data.batch_shape, self.effects.shape[-1]
        effects = self.effects.reshape(-1, size).double()
        covariance = self.covariance.reshape(-1, size, size).double()
        columns = from_normal(
            lambda values: quantity(values)[..., None],
            effects,
            covariance,
            self.data.residual_df(self.n_snps).flatten(),
        )
        columns = {name: values[:, 0] for name, values in columns.items()}
        if self.settings["inference"] == "hmc":
            if not self.chains and effects.isfinite().any():
                raise ValueError("This needs the draws, which brief=True leaves out.")
            columns = {name: torch.full_like(values, math.nan) for name, values in columns.items()}
            for place, draws in self.chains.items():
                values = quantity(self._drawn_effects(draws).double()).flatten()
                found = from_draws(values) | ({"estimate": quantiles(values, (0.5,))[0]} if median else {})
                for name, value in found.items():
                    columns[name][place] = value
        exact = (columns["estimate"] == 0) & (columns["se"] == 0)  # such as a path that the stages rule out
        columns |= {
            "pvalue": columns["pvalue"].masked_fill(exact, 1.0),
            "neg_log10_p": columns["neg_log10_p"].masked_fill(exact, 0.0),
        }
        main = next(iter(self.terms.values()))
        own = {name: values.view(shape).to(main[name].dtype) for name, values in columns.items()}
        return replace(self, terms={term: own | {"status": self.status}}, details={}, notes=None)
