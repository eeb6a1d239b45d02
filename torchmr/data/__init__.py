"""Labelled, masked tensors, results, and their table forms."""
