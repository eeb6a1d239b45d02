"""What the Bayesian methods share: Laplace and HMC inference, their rows, and their results."""
