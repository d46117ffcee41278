"""A dense capsule layer that can be stacked.

Under near-uniform links a dense layer's sums are far shorter than its inputs, and squash then squares their length. So
in a plain stack the lengths vanish, and the gradient with them. Larger initial weights would not mend that for every
router: Optim normalises its weights, and SDA caps each vote at its input's activation.
"""

from typing import Any

import torch
from torch import Tensor, nn

from routelens.models.layers import DenseCapsules
from routelens.routing import RoutingResult
from routelens.routing.maths import length, squash


class RescaledCapsules(DenseCapsules):
    """Brings each example's input capsules to a fixed scale, and makes its votes from `gain` times those."""

    gain: Tensor | None  # None in a model whose weights were trained without rescaling

    def __init__(self, *sizes: Any, gain: float, **options: Any) -> None:
        super().__init__(*sizes, **options)
        self.register_buffer("gain", torch.tensor(gain))
        self.lengths_are_activations = self.routing.router_class.bounded_length

    def forward(self, poses: Tensor, activations: Tensor | None = None) -> RoutingResult:
        if self.gain is None:
            return super().forward(poses, activations)
        mean_square = poses.square().sum(-1, keepdim=True).mean(tuple(range(1, poses.ndim - 1)), keepdim=True)
        poses = poses * (mean_square + 1e-20).rsqrt()
        if self.lengths_are_activations:
            # A typical length becomes 0.8. The squash keeps the longest capsule from drowning the others.
            poses = squash(2 * poses)
            activations = length(poses)
        return super().forward(self.gain * poses, activations)


def accept_plain_weights(model: nn.Module, weights: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """A hook for `load_state_dict`. Weights of a stack that was saved without gains are run as they were trained."""
    layers = {name: layer for name, layer in model.named_children() if isinstance(layer, RescaledCapsules)}
    first = prefix + next(iter(layers))
    if f"{first}.weight" in weights and f"{first}.gain" not in weights:
        for layer in layers.values():
            layer.gain = None
