"""Calibrated routing: each input's links are as sharp as a floor on their entropy allows.

Every iteration raises one bounded objective. docs/calibrated.md has the proof.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from routelens.errors import InputError
from routelens.routing.kernels.temperature import at_entropy
from routelens.routing.maths import TINY, squash
from routelens.routing.router import Children, Parents, Router, register_router

# The lowest temperature, as a share of the mean first agreement. It keeps links continuous where parents tie.
COLDEST = 0.01


class CalibratedState(NamedTuple):
    first_sums: Tensor  # [..., outputs, dim], under uniform links
    sums: Tensor
    links: Tensor
    settled: Tensor | None  # [..., 1, 1]: whether this position's links have stopped moving


@register_router("calibrated")
class Calibrated(Router):
    entropy: float = 0.8  # h: the normalised entropy of each input's links
    feedback: float = 0.1  # α: the weight of the routed sum, against the uniform one, in what votes are compared with
    tolerance: float = 0.0  # a position stops once none of its links moves by this much

    # Links that are sharp at any scale of the votes have gradients so large that deep models stay near chance.
    trains_detached = True

    def __post_init__(self) -> None:
        for name in ("entropy", "feedback"):
            if not 0 < getattr(self, name) <= 1:
                raise InputError(f"{name} must be above 0 and at most 1, not {getattr(self, name)}")
        if not self.tolerance >= 0:
            raise InputError(f"tolerance must be at least 0, not {self.tolerance}")

    def combine(self, children: Children, links: Tensor, previous: Parents | None) -> Parents:
        sums = children.votes.weighted_sum(links)
        before: Any = CalibratedState(sums, sums, links, None) if previous is None else previous.memory
        settled = None
        if self.tolerance and previous is not None:
            settled = (links - before.links).abs().amax((-2, -1), keepdim=True) < self.tolerance
        memory: Any = CalibratedState(before.first_sums, sums, links, settled)
        return Parents(squash(sums), memory=memory)

    def score(self, children: Children, parents: Parents, logits: Tensor) -> Tensor:
        memory: Any = parents.memory
        target = squash(torch.lerp(memory.first_sums, memory.sums, self.feedback))
        coldest = lowest_temperature(memory.first_sums, inputs=logits.shape[-2])
        scores = sharpened(children.votes.agreement(target / coldest), self.entropy)
        return scores if memory.settled is None else torch.where(memory.settled, logits, scores)

    def settled(self, parents: Parents) -> bool:
        memory: Any = parents.memory
        if torch.compiler.is_compiling():  # a graph cannot stop early, and `score` holds settled positions still
            return False
        return memory.settled is not None and bool(memory.settled.all())


def lowest_temperature(first_sums: Tensor, inputs: int) -> Tensor:
    """τ, [..., 1, 1]. Under uniform links, the mean of u_ij · v_j is Σ_j s_j · v_j / inputs."""
    return COLDEST * (first_sums * squash(first_sums)).sum((-2, -1), keepdim=True) / inputs + TINY


def sharpened(scores: Tensor, entropy: float) -> Tensor:
    """β · scores [..., outputs], with the largest β ≤ 1 for each row at which its softmax keeps `entropy`."""
    if entropy == 1 or scores.shape[-1] == 1:
        return 0 * scores
    logits, beta, slope = at_entropy(scores, entropy)
    if not scores.requires_grad:
        return logits
    change = scores - scores.detach()  # 0, but it carries the gradient
    return logits.addcmul(change, beta).addcmul(logits, (change * slope).sum(-1, keepdim=True))
