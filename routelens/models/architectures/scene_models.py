"""Models of scenes, which are sets of parts: a capsule network, and set transformers to compare it with."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from routelens.data.scenes import OBJECTS, POSE
from routelens.models.inputs import Task
from routelens.models.layers import DenseCapsules
from routelens.models.network import Capsules, Network
from routelens.models.registry import architecture
from routelens.routing import Routing, RoutingResult
from routelens.routing.maths import TINY, length

DIM = 8
SCENE_DEFAULTS: dict[str, Any] = {"smallest_size": 1, "inputs": "sets of parts", "epochs": 5, "clip": 1.0}


class PartsByKind(nn.Module):
    """Puts a part's pose, and a 1, in the slot of its kind. One linear map is then an affine map for each kind."""

    def forward(self, parts: Tensor) -> Tensor:
        poses = pad(parts[..., :POSE], (0, 1), value=1.0)
        return (parts[..., POSE:, None] * poses[..., None, :]).flatten(-2)

    @staticmethod
    def width(task: Task) -> int:
        return (task.image_shape[-1] - POSE) * (POSE + 1)


class PartCapsules(PartsByKind):
    def forward(self, parts: Tensor) -> Capsules:  # type: ignore[override]
        return Capsules(super().forward(parts).unsqueeze(-2), parts.new_ones(*parts.shape[:-1], 1))


class OwnReadout(nn.Module):
    """The logit that each output is present: the router's own activation, with a gain and a bias for each output."""

    def __init__(self, outputs: int, routing: Routing) -> None:
        super().__init__()
        # A length lies between 0 and 1, so it starts with a higher gain than a logit does.
        gain, bias = (2.0, -3.0) if routing.router_class.bounded_length else (0.0, -1.0)
        self.log_gain = nn.Parameter(torch.full((outputs,), gain))
        self.bias = nn.Parameter(torch.full((outputs,), bias))

    def forward(self, result: RoutingResult) -> Tensor:
        return self.log_gain.exp() * (length(result.outputs) if result.logits is None else result.logits) + self.bias


class CommonReadout(nn.Module):
    """The same read-out for every router. An output gains from its links, and loses by the spread of their votes."""

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.log_weights = nn.Parameter(torch.zeros(2, outputs))
        self.bias = nn.Parameter(torch.full((outputs,), -1.0))

    def forward(self, result: RoutingResult) -> Tensor:
        links, votes = result.links[-1], result.votes
        mass = links.sum(-2)
        means = votes.weighted_sum(links) / (mass.unsqueeze(-1) + TINY)
        reward, penalty = self.log_weights.exp()
        return reward * mass - penalty * votes.weighted_sum(links, about=means).sum(-1) + self.bias


class LevelledNetwork(Network):
    """Every routed stage has classes of its own, and a read-out for them."""

    readout: nn.ModuleList

    def read_scores(self, last: Any, routed: dict[str, RoutingResult]) -> Tensor:
        return torch.cat([read(result) for read, result in zip(self.readout, routed.values(), strict=True)], -1)


@architecture("scene-caps", lr=0.03, **SCENE_DEFAULTS)
def scene_caps(task: Task, routing: Routing, readout: str = "own") -> Network:
    kinds = len(OBJECTS)
    stages: dict[str, nn.Module] = {"objects": DenseCapsules(1, PartsByKind.width(task), kinds, DIM, routing)}
    if len(task.classes) > kinds:
        stages["groups"] = DenseCapsules(kinds, DIM, len(task.classes) - kinds, DIM, routing)
    readouts = nn.ModuleList(OwnReadout(kinds, routing) if readout == "own" else CommonReadout(kinds) for _ in stages)
    return LevelledNetwork(task, PartCapsules(), stages, readouts)


class BestPart(nn.Linear):
    """Each part scores every class, and a class takes its highest score. A mean over the parts learns far slower."""

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features).amax(-2)


@architecture("set-transformer", lr=0.01, **SCENE_DEFAULTS)
def set_transformer(task: Task, routing: Routing) -> Network:
    return _transformer(task, width=32, heads=4, hidden=64, depth=2)


@architecture("set-transformer-small", lr=0.01, **SCENE_DEFAULTS)
def small_set_transformer(task: Task, routing: Routing) -> Network:
    """About as many parameters as scene-caps."""
    return _transformer(task, width=12, heads=3, hidden=32, depth=1)


def _transformer(task: Task, width: int, heads: int, hidden: int, depth: int) -> Network:
    stem = nn.Sequential(PartsByKind(), nn.Linear(PartsByKind.width(task), width))
    for _ in range(depth):
        stem.append(nn.TransformerEncoderLayer(width, heads, hidden, dropout=0.0, batch_first=True, norm_first=True))
    return Network(task, stem, {}, BestPart(width, len(task.classes)))
