"""How strong a signal each routed layer would get in training."""

from __future__ import annotations

import math
from collections import Counter
from typing import Self

import pandas as pd
import torch
from torch import Tensor, nn

from routelens.analyses.analysis import Analysis, register_analysis
from routelens.capture.adapter import LINKS, OUTPUTS, Adapter
from routelens.capture.captured import CapturedBatch
from routelens.devices import in_float64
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
        self.left, self.examples = first, Counter[str]()
        self.sums: dict[str, list[Tensor]] = {}  # for each layer, the summed gradient of each of its weights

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
            self._add(name, [found[id(weight)] for weight in each], len(data))

    def _add(self, layer: str, gradients: list[Tensor], examples: int) -> None:
        """The sums are as large as the weights, so they are kept in float32 and added to in place."""
        if layer not in self.sums:
            self.sums[layer] = [torch.zeros_like(each, dtype=torch.float32) for each in gradients]
        for total, gradient in zip(self.sums[layer], gradients, strict=True):
            total += gradient
        self.examples[layer] += examples

    def merge(self, other: Self) -> None:
        for name, sums in other.sums.items():
            self._add(name, sums, other.examples[name])

    def table(self) -> pd.DataFrame:
        return pd.DataFrame(
            {"layer": name, "gradient": _norm(sums) / self.examples[name]} for name, sums in self.sums.items()
        )

    def summary(self, table: pd.DataFrame) -> str:
        least = table.loc[table.gradient.fillna(0).idxmin()]
        return f"The smallest gradient is {least.gradient:.2g}, in layer '{least.layer}'."


def _norm(tensors: list[Tensor]) -> float:
    """In float64, where the square of a vanishing gradient is not 0, and in pieces, to spare memory."""
    pieces = (piece for each in tensors for piece in each.flatten().split(2**20))
    return math.hypot(*(float(in_float64(piece).norm()) for piece in pieces))


def _weights_of(model: nn.Module, layer: str) -> list[nn.Parameter]:
    """The trainable weights of the module that routes, or else of the nearest enclosing module that has any."""
    modules, path = dict(named_modules(model)), layer.partition("#")[0].split(".")
    around = (modules.get(".".join(path[:length])) for length in range(len(path), -1, -1))
    trained = ([x for x in module.parameters() if x.requires_grad] for module in around if module is not None)
    return next(filter(None, trained), [])
