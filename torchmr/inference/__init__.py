"""Batched numerics: solvers, implicit gradients, resampling, tails and execution. No genetics here."""
