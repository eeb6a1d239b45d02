"""Many pairs: plan, run, resume, and the results folder."""
