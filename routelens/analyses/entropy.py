"""P1's measure: how undecided is each capsule about its parent?"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import pandas as pd
from torch import nn

from routelens.analyses.passes import Counts, Pass, Tally, passes
from routelens.metrics.entropy import Entropy


def entropy(model: nn.Module, batches: Iterable[Any] | None = None, iters: Counts = None) -> pd.DataFrame:
    """Normalised entropy and input-parent information, one row for each layer and iteration count.

    entropy_sum is P1's H: the sum over the layers of that run.
    """
    return Entropies().over(passes(model, batches, iters)).table()


class Entropies(Tally):
    def __init__(self) -> None:
        self.runs: dict[int | None, dict[tuple[str, int], Entropy]] = defaultdict(lambda: defaultdict(Entropy))

    def update(self, each: Pass) -> None:
        for name, layer in each.trace.items():
            self.runs[each.iterations][name, each.iterations or layer.iterations].update(layer.links[-1])

    def table(self) -> pd.DataFrame:
        tables = [
            pd.DataFrame(
                {"layer": name, "iterations": count, **meter.compute()} for (name, count), meter in run.items()
            )
            for run in self.runs.values()
        ]
        return pd.concat([table.assign(entropy_sum=table.entropy.sum()) for table in tables], ignore_index=True)
