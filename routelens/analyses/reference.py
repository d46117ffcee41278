"""What interventions learn from images other than those scored: mean links, donors' links, and a matching scale."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.interpolate import PchipInterpolator
from torch import Tensor, nn

from routelens.analyses.batching import labelled
from routelens.analyses.replay import Replay
from routelens.metrics.activity import Moments

DONORS = 64
LOWEST_POWER = -2  # of 2: the smallest scale tried


@dataclass
class Reference:
    mean: dict[tuple[str, int], Tensor]  # by layer and step: [*positions, inputs, outputs]
    donors: dict[tuple[str, int], Tensor]  # the same, for each of some images
    scale: dict[str, float]  # uniform links times this give the layer its usual mean activation, where any do


def uniform_links(scale: float, layer: str, step: int, links: Tensor) -> Tensor:
    return torch.full_like(links, scale / links.shape[-1])


def learn_reference(
    model: nn.Module, batches: Iterable[Any], iterations: int | None, seed: int, match: bool = True
) -> Reference:
    moments: dict[tuple[str, int], Moments] = defaultdict(Moments)
    random = np.random.default_rng(seed)
    pool: list[tuple[float, Tensor]] = []
    batch_size = 1
    for images, _ in labelled(model, batches):
        for key, links in _links(Replay(model, images, iterations, seed)).items():
            moments[key].update(links)
        # The images with the lowest random keys are a fair sample, even of a set sorted by class.
        pool += zip(random.random(len(images)), (image.clone() for image in images), strict=True)
        pool = sorted(pool, key=lambda drawn: drawn[0])[:DONORS]
        batch_size = max(batch_size, len(images))

    mean = {key: meter.mean for key, meter in moments.items()}
    # Scales are tried around a child's total weight, which is not 1 where a softmax runs over the wrong axis.
    totals = {name: float(links.sum(-1).mean()) for (name, _), links in mean.items()}
    donors, activations = defaultdict(list), defaultdict(list)
    for images in torch.stack([image for _, image in pool]).split(batch_size):
        replay = Replay(model, images, iterations, seed)
        for key, links in _links(replay).items():
            donors[key].append(links)
        for name, layer in replay.plain.trace.items():
            if match and layer.activations is not None:
                activations[name].append(_activations_by_scale(replay, name, totals[name]))
    scales = {name: _matching_scale(np.sum(parts, 0)) for name, parts in activations.items()}
    return Reference(
        mean,
        {key: torch.cat(parts) for key, parts in donors.items()},
        {name: totals[name] * scale for name, scale in scales.items() if scale is not None},
    )


def _links(replay: Replay) -> dict[tuple[str, int], Tensor]:
    trace = replay.plain.trace
    return {(name, step): links for name, layer in trace.items() for step, links in enumerate(layer.links)}


def _activations_by_scale(replay: Replay, name: str, total: float) -> list[float]:
    """The layer's summed activation as routed, then under uniform links of `total` times each power of 2 to 2J."""
    parents = replay.plain.trace[name].links[-1].shape[-1]
    powers = range(LOWEST_POWER, math.ceil(math.log2(parents)) + 2)
    scaled = (replay.edited(partial(uniform_links, total * 2.0**power), [name]) for power in powers)
    layers = [replay.plain.trace[name], *(each.trace[name] for each in scaled)]
    return [float(layer.activations.double().sum()) for layer in layers if layer.activations is not None]


def _matching_scale(activations: np.ndarray) -> float | None:
    """None where no scale matches, as in Group routing, which divides it out."""
    routed, *uniform = activations
    if not np.isfinite(activations).all():
        return None
    if math.isclose(uniform[-LOWEST_POWER], routed, rel_tol=1e-6):
        return 1.0
    powers = PchipInterpolator(LOWEST_POWER + np.arange(len(uniform)), uniform).solve(routed, extrapolate=False)
    return float(2 ** min(powers, key=abs)) if len(powers) else None
