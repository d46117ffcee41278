"""What the interventions learn from reference examples: their mean links, some of their own, and a matching scale."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from routelens.analyses.sums import SumsByLayer
from routelens.capture.adapter import LINKS, OUTPUTS, RERUNS, STEPS
from routelens.capture.captured import CapturedBatch
from routelens.capture.live import LiveModel
from routelens.data.batch import Batch, concatenated
from routelens.devices import in_float64

DONORS = 64  # reference examples whose links the "shuffled" intervention draws from
LOWEST_POWER = -2  # The smallest scale tried is 2 to this power.


@dataclass
class Reference:
    # By layer and step: the mean links [*positions, inputs, outputs], and the links of each donor.
    mean: dict[tuple[str, int], Tensor] = field(default_factory=dict)
    donors: dict[tuple[str, int], Tensor] = field(default_factory=dict)
    # By layer: the factor on uniform links that gives the usual mean activation, if there is one.
    scale: dict[str, float] = field(default_factory=dict)


def uniform_links(scale: float, layer: str, step: int, links: Tensor) -> Tensor:
    return torch.full_like(links, scale / links.shape[-1])


def learn_reference(model: LiveModel, batches: Any, iterations: int | None, seed: int, match: bool) -> Reference:
    layers, random = SumsByLayer(), np.random.default_rng(seed)
    pool: list[tuple[float, Batch]] = []
    steps, batch_size = set[tuple[str, int]](), 1
    for run in model.captured(batches, {iterations: {LINKS, STEPS, OUTPUTS}}):
        model.check_links(run)
        batch_size = max(batch_size, len(run))
        for part in run.parts():
            for name, layer in part.trace.items():
                for step, links in enumerate(layer.links):
                    layers[name].add_moments(f"step {step}", links, layer)
                    steps.add((name, step))
            # The images with the lowest random keys are a fair sample, even of a set sorted by class.
            pool += zip(random.random(len(part)), map(part.data.take, torch.arange(len(part))[:, None]), strict=True)
            pool = sorted(pool, key=lambda drawn: drawn[0])[:DONORS]

    mean = {(name, step): layers[name].mean(f"step {step}") for name, step in sorted(steps)}
    # Scales are tried around a child's total weight, which is not 1 where a softmax runs over the wrong axis.
    totals = {name: float(links.sum(-1).mean()) for (name, _), links in mean.items()}
    alike = [one for _, one in pool if one.shapes == pool[0][1].shapes]
    donors, activations = defaultdict(list), defaultdict(list)
    for start in range(0, len(alike), batch_size):
        run = model.observed(concatenated(alike[start : start + batch_size]), iterations, {STEPS, RERUNS})
        for name, layer in run.trace.items():
            for step, links in enumerate(layer.links):
                donors[name, step].append(links)
            if match and layer.activations is not None:
                activations[name].append(_activations_by_scale(model, run, name, totals[name]))
    scales = {name: _matching_scale(np.sum(parts, 0)) for name, parts in activations.items()}
    return Reference(
        mean,
        {key: torch.cat(parts) for key, parts in donors.items()},
        {name: totals[name] * scale for name, scale in scales.items() if scale is not None},
    )


def _activations_by_scale(model: LiveModel, run: CapturedBatch, name: str, total: float) -> list[float]:
    """The layer's summed activation as routed, and then under uniform links that sum to `total` times 1/4, 1/2, ...

    The factor doubles until it is at least twice the number of parents.
    """
    parents = run.trace[name].links[-1].shape[-1]
    powers = range(LOWEST_POWER, math.ceil(math.log2(parents)) + 2)
    scaled = (model.rerun(run, partial(uniform_links, total * 2.0**power), [name]) for power in powers)
    layers = [run.trace[name], *(each.trace[name] for each in scaled)]
    return [float(in_float64(layer.activations).sum()) for layer in layers if layer.activations is not None]


def _matching_scale(activations: np.ndarray) -> float | None:
    """The scale at which uniform links give the routed activation. Group routing ignores scale, so it has none."""
    from scipy.interpolate import PchipInterpolator  # late: only interventions need it

    routed, *uniform = activations
    if not np.isfinite(activations).all():
        return None
    if math.isclose(uniform[-LOWEST_POWER], routed, rel_tol=1e-6):
        return 1.0
    powers = PchipInterpolator(LOWEST_POWER + np.arange(len(uniform)), uniform).solve(routed, extrapolate=False)
    return float(2 ** min(powers, key=abs)) if len(powers) else None
