"""int2MR: how a causal effect differs between two groups. docs/int2mr.md has the formulas."""
