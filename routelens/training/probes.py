"""Two small measures that only make sense over training: dead capsules, and inputs that have their final parent."""

from __future__ import annotations

import pandas as pd
import torch
from torch import Tensor

from routelens.analyses.analysis import Analysis
from routelens.analyses.measures import is_dead
from routelens.analyses.result import Result
from routelens.analyses.sums import SumsByLayer
from routelens.capture.adapter import LINKS, OUTPUTS
from routelens.capture.captured import CapturedBatch
from routelens.capture.trace import NO_PARENT
from routelens.errors import NotFinite

SAMPLED_INPUTS = 2048  # of each layer, so that a row stays a few kilobytes


class DeadCapsules(Analysis):
    needs = frozenset([OUTPUTS])
    headline = ("dead",)

    def __init__(self) -> None:
        self.layers = SumsByLayer()

    def update(self, batch: CapturedBatch) -> None:
        for name, layer in batch.trace.items():
            if layer.activations is not None:
                if layer.activations.isnan().any():
                    raise NotFinite(f"the activations of layer {name!r} are not finite")
                self.layers[name].add_moments("activations", layer.activations)

    def table(self) -> pd.DataFrame:
        rows = [(name, float(is_dead(sums).double().mean())) for name, sums in self.layers.items()]
        return pd.DataFrame(rows, columns=["layer", "dead"])


class ChosenParents(Analysis):
    needs = frozenset([LINKS])

    def __init__(self) -> None:
        self.layers: dict[str, list[Tensor]] = {}

    def update(self, batch: CapturedBatch) -> None:
        for name, layer in batch.trace.items():
            self.layers.setdefault(name, []).append(layer.chosen_parents.flatten().int().cpu())

    def table(self) -> pd.DataFrame:
        return pd.DataFrame({"layer": list(self.layers)})

    @staticmethod
    def sample(result: Result) -> dict[str, Tensor]:
        """The parents of a random sample of each layer's inputs, which is the same sample at every look."""
        [*_, part] = result.parts.values()
        assert isinstance(part, ChosenParents)
        sampled = {}
        for name, parents in ((name, torch.cat(each)) for name, each in part.layers.items()):
            places = torch.randint(
                len(parents), [SAMPLED_INPUTS], generator=torch.Generator().manual_seed(0), device="cpu"
            )
            sampled[name] = parents if len(parents) <= SAMPLED_INPUTS else parents[places]
        return sampled


def saturation(looks: list[dict[str, Tensor]]) -> list[dict[str, float]]:
    """For each look, the share of each layer's inputs that already have their final parent."""
    final = next(filter(None, reversed(looks)), {})
    return [
        {
            f"saturation/{name}": float((look[name] == parents)[parents != NO_PARENT].double().mean())
            for name, parents in final.items()
            if name in look and look[name].shape == parents.shape and (parents != NO_PARENT).any()
        }
        for look in looks
    ]
