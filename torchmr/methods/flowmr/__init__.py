"""FLOW-MR: direct and indirect effects among traits in time order. docs/flowmr.md has the formulas."""
