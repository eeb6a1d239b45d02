"""What is done with data or with fits: diagnostics, sensitivity, influence and enrichment."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, ["diagnostics"])
