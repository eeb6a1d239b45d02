"""Estimators of one exposure's effect on one outcome."""
