"""Analyse a few simulated pairs, find the variants that move their estimates most, and draw one."""

import torchmr as mr

simulation = mr.simulate.pcmr(3, effect=0.1, pleiotropic_share=0.3, background=10_000)
pairs = simulation.data

table = mr.fit(pairs, ["ivw", "pcmr"], background=simulation.background)
print(table.query("term == 'causal'")[["exposure", "method", "estimate", "pvalue", "pleiotropy_pvalue"]])

influence = mr.influence(mr.PCMR(n_boot=0), pairs)
print("Each pair's most influential variant:", influence.abs().nan_to_num().argmax(1).tolist())

mr.plot.scatter(table, data=pairs, pair=0).figure.savefig("scatter.png")
print("Wrote scatter.png")
