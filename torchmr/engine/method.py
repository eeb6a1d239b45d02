"""The base of every estimator."""

import inspect
from typing import Any, ClassVar

import torch
from torch import nn

from torchmr import defaults
from torchmr.data.batch import Batch
from torchmr.data.result import Result
from torchmr.data.weights import weighted
from torchmr.engine.driver import run
from torchmr.engine.fitter import BlockFitter


class Method(BlockFitter, nn.Module):
    """An estimator. Options go to the constructor; data and the seed go to the call.

    A subclass has a `name` and a `fit_block`, and declares what it `needs`, what it `shows` and how it `runs`.
    docs/architecture.md has an example.
    """

    paper: ClassVar[str] = ""  # what to cite
    assumes: ClassVar[str] = ""
    _defaults: ClassVar[dict[str, Any]] = {}

    def __init_subclass__(cls) -> None:
        parameters = inspect.signature(cls.__init__).parameters.values()
        cls._defaults = {p.name: p.default for p in parameters if p.default is not p.empty}

    def forward(
        self,
        data: Batch,
        *,
        weights: Any = None,
        seed: int = defaults.SEED,
        device: str | torch.device | None = None,
        compile: bool | None = None,
        brief: bool = False,
        **inputs: Any,
    ) -> Result:
        """Fit every pair in `data`.

        Parameters
        ----------
        weights : [..., snp], optional
            Each variant's outcome variance is divided by its weight, and 0 leaves it out. See docs/gradients.md.
        seed : int
            Fixes all resampling.
        device : optional
            Where to compute, a block at a time. By default, where the data are. Results are returned there.
        compile : bool, optional
            Whether to use torch.compile. By default it is used for jobs large enough to repay it.
        brief : bool
            Save memory by leaving out per-variant output and posterior draws.
        """
        return run([self], weighted(data, weights), seed, device, compile, brief, inputs)[0]

    @property
    def options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._defaults}

    def extra_repr(self) -> str:
        return ", ".join(f"{k}={v!r}" for k, v in self.options.items() if repr(v) != repr(self._defaults[k]))
