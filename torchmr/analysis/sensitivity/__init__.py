"""How far invalid instruments could move an estimate. docs/sensitivity.md has the formulas."""
