"""A whole method in one file: it needs a region with positions and LD, and has no estimate."""

import torch

import torchmr as mr


def draw_peaks(view, ax):
    variants = view.per_variant(draw_peaks)
    ax.plot(view.pairs()["pos"], variants["tagging"])


class SharedPeak(mr.Method):
    """The r² between the variants at which the two traits' signals peak, and how far apart those are."""

    name = "shared_peak"
    assumes = "each trait has one signal in the region"
    needs = mr.Needs(region=True, ld="required", columns=("pos",))
    shows = mr.Shows(
        values=("peak_r2", "peak_distance"),
        pictures=(mr.Picture(draw_peaks, "Each variant's r² with the exposure's peak."),),
    )

    def __init__(self):
        super().__init__()

    def fit_block(self, block, job):
        x, sx, y, sy = block.pair()
        pairs, first, second = torch.arange(len(x)), (x / sx).abs().argmax(1), (y / sy).abs().argmax(1)
        tagging = block["ld"][pairs, first].square()
        distance = (block["pos"][pairs, first] - block["pos"][pairs, second]).abs()
        terms = {"peaks": {"peak_r2": tagging[pairs, second], "peak_distance": distance}}
        return mr.Fit(terms, variants={"tagging": tagging})
