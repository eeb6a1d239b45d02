"""Analyse a few simulated pairs, then find the variant that moves an estimate most."""

import torchmr as mr

simulation = mr.simulate.pcmr(3, effect=0.1, pleiotropic_share=0.3, background=10_000)
pairs = simulation.data

table = mr.fit(pairs, ["ivw", "pcmr"], background=simulation.background)
print(table.query("term == 'causal'")[["exposure", "method", "estimate", "pvalue", "pleiotropy_pvalue"]])

pairs.beta_outcome.requires_grad_()
result = mr.PCMR(n_boot=0)(pairs)
result.estimate.sum().backward()
influence = (pairs.beta_outcome.grad * pairs.se_outcome).nan_to_num()
print("Each pair's most influential variant:", influence.abs().argmax(1).tolist())
print(result.to_variant_frame().head())
