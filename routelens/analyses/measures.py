"""Measures from later work: T and D scores, active and dead capsules, routing dynamics, and the steady state."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor, nn

from routelens.analyses.passes import Counts, Pass, Tally, passes
from routelens.capture import LayerTrace
from routelens.metrics.activity import ACTIVE, DEAD, Activity, Moments
from routelens.metrics.dynamics import routing_dynamics
from routelens.metrics.entropy import Entropy
from routelens.metrics.steady_state import STEADY, SteadyState
from routelens.routing.maths import shares

COLUMNS = [
    *("layer", "iterations", "capsules", "t_score", "d_score", "active", "active_rate", "dead", "dead_rate"),
    *("activation_mean", "activation_sum", "dyr", "dys"),
    *("residual", "residual_max", "steady", "steady_zero", "steady_one", "steady_tied"),
]


def measures(
    model: nn.Module,
    batches: Iterable[Any] | None = None,
    iters: Counts = None,
    *,
    active: float = ACTIVE,
    dead: float = DEAD,
    steady: float = STEADY,
) -> pd.DataFrame:
    """One row for each layer and iteration count. `active`, `dead` and `steady` are the thresholds."""
    return Measures(active, dead, steady).over(passes(model, batches, iters)).by_layer()


def mean_tree(model: nn.Module, batches: Iterable[Any] | None = None, iters: Counts = None) -> pd.DataFrame:
    """The mean and spread over images of the link between each pair of types, averaged over positions."""
    return Measures().over(passes(model, batches, iters)).by_type()


class LayerMeasures:
    def __init__(self, active: float, dead: float, steady: float) -> None:
        self.entropy, self.links = Entropy(), Moments()
        self.activity, self.steady_state = Activity(active, dead), SteadyState(steady)

    def update(self, layer: LayerTrace) -> None:
        self.entropy.update(layer.links[-1])
        self.links.update(shares(layer.links[-1]))
        if layer.activations is not None:
            self.activity.update(layer.activations)
        if layer.iterations > 1:
            self.steady_state.update(layer.links[-1], layer.links[-2])

    @property
    def has_activations(self) -> bool:
        return self.activity.activations.images > 0

    @property
    def has_residuals(self) -> bool:
        return self.steady_state.residuals.images > 0

    def summary(self) -> pd.DataFrame:
        row = {
            "capsules": self.links.mean[..., 0, :].numel(),
            "t_score": 1 - self.entropy.compute()["entropy"] if self.links.mean.shape[-1] > 1 else np.nan,
            **routing_dynamics(self.links.std, ~self.activity.dead if self.has_activations else None),
            **(self.activity.compute() if self.has_activations else {}),
            **(self.steady_state.compute() if self.has_residuals else {}),
        }
        return pd.DataFrame([row])

    def by_capsule(self) -> pd.DataFrame:
        if not self.has_activations:
            return pd.DataFrame()
        activity = self.activity
        values = {"mean": activity.activations.mean, "std": activity.activations.std}
        return _long(["position", "output"], **values, active_rate=activity.active.mean, dead=activity.dead)

    def by_link(self) -> pd.DataFrame:
        table = _long(["position", "input", "output"], mean=self.links.mean, std=self.links.std)
        residuals = self.steady_state.residuals
        return table.assign(residual=residuals.mean.flatten().cpu().numpy() if self.has_residuals else np.nan)

    def by_type(self) -> pd.DataFrame:
        table = self.by_link().groupby(["input", "output"], as_index=False)[["mean", "std"]].mean()
        activations = self.by_capsule().groupby("output")["mean"].mean() if self.has_activations else {}
        return table.assign(activation=table.output.map(activations).astype(float))


class Measures(Tally):
    """The meters of every layer and iteration count, and the tables that they give."""

    def __init__(self, active: float = ACTIVE, dead: float = DEAD, steady: float = STEADY) -> None:
        self.thresholds = (active, dead, steady)
        self.meters: dict[tuple[str, int], LayerMeasures] = {}

    def update(self, each: Pass) -> None:
        for name, layer in each.trace.items():
            key = name, each.iterations or layer.iterations
            self.meters.setdefault(key, LayerMeasures(*self.thresholds)).update(layer)

    def by_layer(self) -> pd.DataFrame:
        return self._stacked(LayerMeasures.summary).reindex(columns=COLUMNS)

    def by_capsule(self) -> pd.DataFrame:
        return self._stacked(LayerMeasures.by_capsule)

    def by_link(self) -> pd.DataFrame:
        return self._stacked(LayerMeasures.by_link)

    def by_type(self) -> pd.DataFrame:
        return self._stacked(LayerMeasures.by_type)

    def _stacked(self, table_of: Callable[[LayerMeasures], pd.DataFrame]) -> pd.DataFrame:
        keys = ["layer", "iterations"]
        tables = {key: table_of(meter) for key, meter in self.meters.items()}
        return pd.concat(tables, names=keys).reset_index(keys).reset_index(drop=True)


def _long(axes: list[str], **tensors: Tensor) -> pd.DataFrame:
    """One row for each element of tensors [*positions, *axes[1:]]. Positions are numbered row by row."""
    first = next(iter(tensors.values()))
    shape = first.reshape(-1, *first.shape[1 - len(axes) :]).shape
    index = pd.MultiIndex.from_product([range(size) for size in shape], names=axes)
    return pd.DataFrame({name: each.flatten().cpu().numpy() for name, each in tensors.items()}, index).reset_index()
