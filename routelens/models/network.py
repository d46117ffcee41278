"""The shape that every built-in model has: prepare, stem, routed stages, read-out."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from routelens.models.inputs import Prepare, Task
from routelens.models.layers import CapsuleLayer
from routelens.models.wrapping import wrappings
from routelens.routing import RoutingResult


class Capsules(NamedTuple):
    """What a stem hands to the first routed stage."""

    outputs: Tensor  # [batch, *positions, types, dim]
    activations: Tensor | None = None


@dataclass
class NetworkOutput:
    """What `Network.run` returns: the class scores, and the result of each routed layer by its name."""

    scores: Tensor  # [batch, classes]
    routed: dict[str, RoutingResult] = field(default_factory=dict)
    reconstruction_error: Tensor | None = None  # [batch]


class ResidualCapsules(nn.Module):
    """Two routed layers, added to a routed shortcut. The sum is not squashed."""

    def __init__(self, first: CapsuleLayer, second: CapsuleLayer, shortcut: CapsuleLayer) -> None:
        super().__init__()
        self.first, self.second, self.shortcut = first, second, shortcut

    def forward(self, poses: Tensor, activations: Tensor | None) -> tuple[Capsules, dict[str, RoutingResult]]:
        first = self.first(poses, activations)
        second = self.second(first.outputs, first.activations)
        shortcut = self.shortcut(poses, activations)
        mean_activation = None if second.logits is None else (second.activations + shortcut.activations) / 2
        merged = Capsules(second.outputs + shortcut.outputs, mean_activation)
        return merged, {"first": first, "second": second, "shortcut": shortcut}


class Network(nn.Module):
    """A built-in model: it prepares the images, runs an unrouted stem and the routed stages, and reads out scores.

    Calling it on images gives class scores `[batch, classes]`. They are capsule lengths if `scores_are_lengths`, and
    otherwise logits. A CNN is a network with no routed stage.
    """

    def __init__(
        self,
        task: Task,
        stem: nn.Module,
        stages: dict[str, nn.Module],
        readout: nn.Module,
        *,
        scores_are_lengths: bool = False,
        decoder: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.task = task
        self.scores_are_lengths = scores_are_lengths
        self.info: dict[str, Any] = {}  # what its checkpoint says of it: settings, results, versions
        self.checkpoint = ""  # the file that it was loaded from
        self.prepare = Prepare(task)
        self.stem = stem
        self.stage_names = list(stages)
        for name, stage in stages.items():
            self.add_module(name, stage)
        self.readout = readout
        self.decoder = decoder

    def __repr__(self) -> str:
        weights = sum(weight.numel() for weight in self.parameters())
        layers = ", ".join(self.stage_names) or "none"
        return f"<Network {self.info.get('arch', '')}: {weights:,} parameters; routed layers: {layers}>"

    @property
    def is_routed(self) -> bool:
        return bool(self.stage_names)

    def forward(self, images: Tensor) -> Tensor:
        return self.run(images).scores

    def run(self, images: Tensor, labels: Tensor | None = None) -> NetworkOutput:
        """A forward pass that also returns each layer's routing and, given `labels`, the decoder's error."""
        state, routed = self.stem(self.prepare(images)), {}
        for name in self.stage_names:
            stage = getattr(self, name)
            if isinstance(stage, ResidualCapsules):
                state, parts = stage(state.outputs, state.activations)
                routed.update({f"{name}.{part}": result for part, result in parts.items()})
            else:
                state = routed[name] = stage(state.outputs, state.activations)
        output = NetworkOutput(self.read_scores(state, routed), routed)
        if self.decoder is not None and labels is not None:
            class_poses = output.routed[self.stage_names[-1]].outputs
            output.reconstruction_error = self.decoder(class_poses, labels, self.prepare.pixels(images))
        return output

    def read_scores(self, last: Any, routed: dict[str, RoutingResult]) -> Tensor:
        """The class scores, from the last stage. A subclass may read the results of all the `routed` layers."""
        return self.readout(last)


def network_of(model: nn.Module) -> Network | None:
    """The model, or one of the wrappers around it, if that is a `Network`."""
    return next((each for each in wrappings(model) if isinstance(each, Network)), None)
