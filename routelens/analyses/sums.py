"""Running sums over examples. Their memory does not grow with the examples, and two of them merge."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from routelens.capture.trace import LayerTrace
from routelens.devices import in_float64
from routelens.errors import InputError


class Sums(dict[str, Tensor]):
    """Sums by name. Where batches differ in length, the places along that axis count as one."""

    def add(self, **sums: Any) -> None:
        for name, value in sums.items():
            new = in_float64(torch.as_tensor(value))
            old = self.get(name)
            if old is not None and old.shape != new.shape:
                if old.ndim != new.ndim or old.shape[-1] != new.shape[-1]:
                    raise InputError("a routed layer's number of outputs changes from one batch to the next")
                axes = [axis for axis, size in enumerate(new.shape) if size != old.shape[axis]]
                old, new = old.sum(axes, keepdim=True), new.sum(axes, keepdim=True)
            self[name] = new if old is None else old + new

    def add_moments(self, name: str, values: Tensor, layer: LayerTrace | None = None) -> None:
        """What `mean` and `std` need. `layer` is given where the `values` have the shape of its links."""
        counted = taking_part(layer.links[-1]) if layer else None
        values = in_float64(values)
        count = values.new_ones(*values.shape[:-1], 1) if counted is None else in_float64(counted)
        values = values if counted is None else values * count
        sums = {name: values, f"{name} squares": values.square(), f"{name} count": count}
        self.add(**{key: over_examples(each, layer) for key, each in sums.items()})

    def mean(self, name: str) -> Tensor:
        return self[name] / self[f"{name} count"].clamp_min(1)

    def std(self, name: str) -> Tensor:
        """Over the examples seen, divided by their number."""
        mean_square = self[f"{name} squares"] / self[f"{name} count"].clamp_min(1)
        return (mean_square - self.mean(name).square()).clamp_min(0).sqrt()


class SumsByLayer(dict[str, Sums]):
    def __missing__(self, layer: str) -> Sums:
        return self.setdefault(layer, Sums())

    def merge(self, other: SumsByLayer) -> None:
        for layer, sums in other.items():
            self[layer].add(**sums)


def over_examples(values: Tensor, layer: LayerTrace | None) -> Tensor:
    """A gate treats every token alike, so there a token is an example too, and its position is no separate input."""
    return (values.sum(-2, keepdim=True) if layer and layer.kind == "experts" else values).sum(0)


def taking_part(links: Tensor) -> Tensor | None:
    """[batch, *positions, inputs, 1]: false for a masked or dropped input, whose links are all 0. None if none is."""
    linked = links.sum(-1, keepdim=True) != 0
    return None if linked.all() else linked


def long_table(layer: str, axes: list[str], tensors: dict[str, Tensor]) -> pd.DataFrame:
    """One row for each element of `tensors` [*positions, *axes[1:]]. Positions are numbered row by row."""
    first = next(iter(tensors.values()))
    places = np.indices(first.reshape(-1, *first.shape[1 - len(axes) :]).shape).reshape(len(axes), -1)
    values = {name: each.flatten().numpy(force=True) for name, each in tensors.items()}
    return pd.DataFrame({"layer": layer, **dict(zip(axes, places, strict=True)), **values})
