"""Mendelian randomization in PyTorch: batched, differentiable, on CPU or GPU."""

import lazy_loader

__version__ = "0.2.0"

# __init__.pyi lists the public names. They load on first use, so that `torchmr --help` does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
