"""The network of Paik et al.: ResNet-34 and a capsule head, whose form follows the paper of each router."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from routelens.models.inputs import Task
from routelens.models.layers import DenseCapsules, soften_first_links
from routelens.models.network import Capsules, Network
from routelens.models.parts import ActivationReadout, AsCapsules, Decoder, resnet
from routelens.models.registry import architecture
from routelens.models.rescaled import RescaledCapsules, accept_plain_weights
from routelens.routing import Routing

FEATURES, TYPES, DIM = 512, 32, 16
PLAIN_STEMS = {  # (width, kernel, stride) of each convolution
    "two-layer": [(256, 3, 2), (FEATURES, 3, 2)],  # the ablation of Paik et al.
    "small": [(32, 3, 2), (64, 3, 2), (64, 3, 2), (128, 3, 1), (FEATURES, 1, 1)],  # ResNet-34's output grid, for a CPU
}
UNPOOLED = ("em", "group")  # they weigh inputs by a separate activation
UNSQUASHED = ("optim", "attention")
LAYER_OPTIONS: dict[str, dict[str, Any]] = {
    "em": {"matrix_poses": True, "weight_std": 0.5},
    "attention": {"shared_weights": True, "learned_start": True},
}

WIDE_PRIOR = {"variational-bayes": {"prior_scatter": 64.0}}  # At the authors' 1, links polarize before any training.


class Primary(nn.Module):
    """32 capsules from the pooled features, or 32 gated capsules at each position."""

    order: Tensor

    def __init__(self, router: str, regroup: bool, unsquashed: bool) -> None:
        super().__init__()
        self.gate = nn.Conv2d(FEATURES, TYPES, 1) if router in UNPOOLED else None
        self.capsules = AsCapsules(DIM, squashed=not unsquashed and router not in UNPOOLED + UNSQUASHED)
        # A generator of its own, so that regrouping changes no initial weight.
        shuffled = torch.randperm(FEATURES, generator=torch.Generator().manual_seed(0), device="cpu")
        self.register_buffer("order", shuffled if regroup else torch.arange(FEATURES))

    def forward(self, features: Tensor) -> Capsules:
        if self.gate is None:
            return self.capsules(features.mean((2, 3))[:, self.order])
        return Capsules(self.capsules(features[:, self.order]).outputs, self.gate(features).sigmoid().movedim(1, -1))


@architecture("resnet34-caps", smallest_size=8, router_options=WIDE_PRIOR, size=32, fit="window")
def resnet34_caps(
    task: Task,
    routing: Routing,
    stem: str = "resnet34",
    capsule_layers: int = 1,
    regroup: bool = False,
    decoder: bool = False,
    unsquashed: bool = False,
    weight_std: float | None = None,
) -> Network:
    if stem == "resnet34":
        features = resnet(task.channels, (64, 128, 256, FEATURES), (3, 4, 6, 3))
    else:
        features, inputs = [], task.channels
        for width, kernel, stride in PLAIN_STEMS[stem]:
            features += [nn.Conv2d(inputs, width, kernel, stride, kernel // 2), nn.BatchNorm2d(width), nn.ReLU()]
            inputs = width
    outputs = {f"layer{number}": TYPES for number in range(1, capsule_layers)} | {"classes": len(task.classes)}
    options = LAYER_OPTIONS.get(routing.router, {}) | ({} if weight_std is None else {"weight_std": weight_std})
    layer: Any = DenseCapsules if capsule_layers == 1 else partial(RescaledCapsules, gain=_gain(routing))
    network = Network(
        task,
        nn.Sequential(*features, Primary(routing.router, regroup, unsquashed)),
        {name: layer(TYPES, DIM, count, DIM, routing, **options) for name, count in outputs.items()},
        ActivationReadout(),
        scores_are_lengths=routing.router_class.bounded_length,
        decoder=Decoder(task) if decoder else None,
    )
    if capsule_layers > 1:
        soften_first_links([network])
        network.register_load_state_dict_pre_hook(accept_plain_weights)
    return network


def _gain(routing: Routing) -> float:
    """The scale of a stacked layer's inputs, chosen on validation images.

    It is low enough for the links to start soft, because a stack whose links start sharp stays at chance.
    """
    gains = {
        "em": 0.2,  # The votes then spread less than EM's ε.
        "attention": 3 / max(routing.iterations, 3),  # Its outputs grow with every iteration.
        "sda": 8.0,  # Nearly every vote then reaches its cap, so that no output is nearer for having a shorter vote.
        "self-routing": 10.0,  # Its links start uniform at any scale, and learn faster from longer poses.
        "variational-bayes": 4.0,  # Its prior pulls every output towards 0.
    }
    return gains.get(routing.router, 4.0 if routing.router_class.bounded_length else 1.0)
