"""MR as a layer: a network learns from annotations which instruments are pleiotropic.

It never sees a causal effect or a label. It is trained only to raise IVW's likelihood across many pairs, where a
variant's weight says how close to its pair's line it is expected to lie.
"""

import torch
from torch import nn

import torchmr as mr

torch.manual_seed(0)


def simulate(pairs, variants=60):
    """Variants with both of the first two annotations tend to have a direct effect. The other three are noise."""
    annotations, effect = torch.randn(pairs, variants, 5), 0.2 * torch.randn(pairs)
    pleiotropic = torch.rand(pairs, variants) < (8 * annotations[..., :2].amin(-1)).sigmoid()
    x = 0.04 + 0.04 * torch.rand(pairs, variants)
    y = effect[:, None] * x + pleiotropic * (0.02 + 0.03 * torch.randn_like(x))
    data = mr.Pairs(x + 0.003 * torch.randn_like(x), 0.003, y + 0.005 * torch.randn_like(y), 0.005)
    return data, annotations, effect, pleiotropic


network = nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 1), nn.Sigmoid(), nn.Flatten(-2))

pairs, annotations, _, _ = simulate(300)
likelihood = mr.IVW().likelihood(pairs)  # a slope for each training pair
optimiser = torch.optim.Adam([*network.parameters(), *likelihood.parameters()], lr=0.03)
for _ in range(400):
    optimiser.zero_grad()
    (-likelihood(pairs, weights=network(annotations)).mean()).backward()
    optimiser.step()

held_out, annotations, effect, pleiotropic = simulate(1000)
with torch.no_grad():
    weights = network(annotations)
    estimates = {
        "unweighted IVW": mr.IVW()(held_out).estimate,
        "weighted median": mr.WeightedMedian(n_boot=0)(held_out).estimate,
        "learned weights": mr.IVW()(held_out, weights=weights).estimate,
    }
errors = {name: float((estimate - effect).square().mean().sqrt()) for name, estimate in estimates.items()}
for name, error in errors.items():
    print(f"{name}: root mean squared error {error:.4f} on held-out pairs")
print(f"Mean weight: {weights[pleiotropic].mean():.2f} if pleiotropic, {weights[~pleiotropic].mean():.2f} if valid.")
