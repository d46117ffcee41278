"""How strong a signal each routed layer would get in training."""

from __future__ import annotations

from typing import Self

import pandas as pd
import torch
from torch import nn

from routelens.analyses.analysis import Analysis, register_analysis
from routelens.analyses.sums import SumsByLayer
from routelens.capture.adapter import LINKS, OUTPUTS, Adapter
from routelens.capture.captured import CapturedBatch
from routelens.errors import NotApplicable
from routelens.models.wrapping import named_modules


@register_analysis("gradients")
class Gradients(Analysis):
    """How large a gradient reaches each routed layer?

    This is the norm of the gradient of the mean cross-entropy with respect to the layer's weights. A layer with a very
    small one will hardly learn.
    """

    title = "Gradients"
    needs = frozenset([LINKS, OUTPUTS])
    headline = ("gradient",)
    in_report = False

    def __init__(self, first: int | None = None) -> None:
        """`first` limits the number of examples, since a backward pass costs more than the other analyses."""
        self.left, self.layers = first, SumsByLayer()

    def start(self, model: Adapter, iterations: int | None) -> None:
        model.live()

    def update(self, batch: CapturedBatch) -> None:
        model, data = batch.model.live(), batch.data.take(torch.arange(len(batch))[: self.left])
        batch.required_labels()
        if not len(data):
            return
        self.left = self.left and self.left - len(data)
        weights = {name: _weights_of(model.module, name) for name in batch.trace}
        every = list({id(weight): weight for each in weights.values() for weight in each}.values())
        with torch.enable_grad():
            loss = model.run(data, batch.iterations, gradients=True).cross_entropy()
        if not every or not loss.requires_grad:
            raise NotApplicable("no gradient flows from the model's scores to the weights of a routed layer")
        found = dict(zip(map(id, every), torch.autograd.grad(loss, every, materialize_grads=True), strict=True))
        for name, each in weights.items():
            gradients = {str(place): found[id(weight)] for place, weight in enumerate(each)}
            self.layers[name].add(examples=len(data), **gradients)

    def merge(self, other: Self) -> None:
        self.layers.merge(other.layers)

    def table(self) -> pd.DataFrame:
        norms = {
            name: nn.utils.get_total_norm([x for key, x in sums.items() if key != "examples"]) / sums["examples"]
            for name, sums in self.layers.items()
        }
        return pd.DataFrame({"layer": name, "gradient": float(norm)} for name, norm in norms.items())

    def summary(self, table: pd.DataFrame) -> str:
        least = table.loc[table.gradient.fillna(0).idxmin()]
        return f"The smallest gradient is {least.gradient:.2g}, in layer '{least.layer}'."


def _weights_of(model: nn.Module, layer: str) -> list[nn.Parameter]:
    """The trainable weights of the module that routes, or else of the nearest enclosing module that has any."""
    modules, path = dict(named_modules(model)), layer.partition("#")[0].split(".")
    around = (modules.get(".".join(path[:length])) for length in range(len(path), -1, -1))
    trained = ([x for x in module.parameters() if x.requires_grad] for module in around if module is not None)
    return next(filter(None, trained), [])
