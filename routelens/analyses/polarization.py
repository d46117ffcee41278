"""P2's Figure 2: do the links go to 0 and 1 as routing iterates?"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import pandas as pd
from torch import nn

from routelens.analyses.passes import Counts, Pass, Tally, passes
from routelens.metrics.polarization import Polarization


def polarization(model: nn.Module, batches: Iterable[Any] | None = None, iters: Counts = None) -> pd.DataFrame:
    """A histogram of the final links for each layer and iteration count, one row a bin.

    The columns near_zero, above_half, near_one, step and log_step describe the whole histogram.
    """
    return Histograms().over(passes(model, batches, iters)).table()


class Histograms(Tally):
    def __init__(self) -> None:
        self.meters: dict[str, dict[int, Polarization]] = defaultdict(lambda: defaultdict(Polarization))

    def update(self, each: Pass) -> None:
        for name, layer in each.trace.items():
            previous = layer.links[-2] if layer.iterations > 1 else None
            self.meters[name][each.iterations or layer.iterations].update(layer.links[-1], previous)

    def table(self) -> pd.DataFrame:
        histograms = [
            pd.DataFrame({"layer": name, "iterations": count, **meter.compute()})
            for name, by_count in self.meters.items()
            for count, meter in by_count.items()
        ]
        return pd.concat(histograms, ignore_index=True)
