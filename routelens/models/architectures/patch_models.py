"""Models that parse images: capsule networks whose inputs are small patches, and a CNN to compare them with."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, max_pool2d, pad

from routelens.errors import InputError
from routelens.models.architectures.scene_models import OwnReadout
from routelens.models.inputs import Task
from routelens.models.layers import DenseCapsules
from routelens.models.network import Capsules, Network
from routelens.models.registry import architecture
from routelens.routing import Routing, RoutingResult

FEATURES = 32
PLACE_GAIN = 3.0  # With a lower one, the first votes hardly depend on their places, and training often stalls.
DEFAULTS: dict[str, Any] = {"mean": [0.0], "std": [1.0], "lr": 0.01, "batch_size": 32, "epochs": 2, "clip": 1.0}


class InkiestPixels(nn.Module):
    """Picks the 20 pixels with the most ink around them, and gives their rows, columns and starting activation logits.

    The local maxima alone would miss parts that overlap. Pixels that are not maxima start almost silent, because two
    inputs on one part always agree, and training stalls on that agreement.
    """

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        ink = avg_pool2d(images.mean(1, keepdim=True), 3, 1, 1, divisor_override=1)
        is_peak = (ink >= max_pool2d(ink, 3, 1, 1)).flatten(1).to(ink.dtype)
        chosen = (ink.flatten(1) + 0.75 * is_peak).topk(20).indices
        return chosen // images.shape[-1], chosen % images.shape[-1], 4 * is_peak.gather(1, chosen) - 3


class GridPixels(nn.Module):
    """Gives the rows, columns and starting activation logits of a fixed grid of 5 by 5 pixels."""

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        numbers = torch.arange(25, device=images.device).expand(images.shape[0], -1)
        rows, columns = ((1 + each) * images.shape[-1] // 6 for each in (numbers // 5, numbers % 5))
        return rows, columns, images.new_ones(numbers.shape)


class Patches(nn.Module):
    """A capsule at each chosen pixel. Its pose is what a small network makes of the patch there, and then its place."""

    def __init__(self, task: Task, choose: nn.Module, window: int) -> None:
        super().__init__()
        self.choose, self.window = choose, window
        self.describe = nn.Sequential(nn.Linear(task.channels * window**2, 64), nn.ReLU(), nn.Linear(64, FEATURES))
        self.activate = nn.Linear(FEATURES, 1)

    def forward(self, images: Tensor) -> Capsules:
        rows, columns, first_logits = self.choose(images)
        windows = pad(images, [self.window // 2] * 4).unfold(2, self.window, 1).unfold(3, self.window, 1)
        examples = torch.arange(images.shape[0], device=images.device).unsqueeze(-1)
        features = self.describe(windows[examples, :, rows, columns].flatten(2))
        places = (2 * torch.stack([rows, columns], -1) + 1) / images.shape[-1] - 1
        poses = torch.cat([features, PLACE_GAIN * places], -1)
        return Capsules(poses, (self.activate(features).squeeze(-1) + first_logits).sigmoid())


class PatchCapsules(DenseCapsules):
    """Routes `Patches`, and says where in the image each one lies. With one type, all share their vote matrices."""

    def __init__(self, types: int, outputs: int, dim: int, routing: Routing) -> None:
        super().__init__(types, FEATURES + 2, outputs, dim, routing)
        self.lengths_are_activations = routing.router_class.bounded_length

    def forward(self, poses: Tensor, activations: Tensor | None = None) -> RoutingResult:
        assert activations is not None
        weighed = poses * activations.unsqueeze(-1) if self.lengths_are_activations else poses
        result = super().forward(weighed.unflatten(1, (-1, self.input_shape[0])), activations)
        result.places = (poses[..., -2:].detach() / PLACE_GAIN + 1) / 2
        return result


@architecture("glyph-caps", smallest_size=5, **DEFAULTS)
def glyph_caps(task: Task, routing: Routing) -> Network:
    return _patch_network(task, routing, Patches(task, InkiestPixels(), window=5), types=1, dim=4)


@architecture("grid-caps", smallest_size=6, **DEFAULTS)
def grid_caps(task: Task, routing: Routing) -> Network:
    return _patch_network(task, routing, Patches(task, GridPixels(), window=11), types=25, dim=8)


def _patch_network(task: Task, routing: Routing, stem: Patches, types: int, dim: int) -> Network:
    if task.window and task.image_shape[1:] != (task.size, task.size):
        raise InputError(
            "this model says where in the image its inputs lie, so it cannot pad or crop: use --fit resize"
        )
    classes = len(task.classes)
    return Network(task, stem, {"objects": PatchCapsules(types, classes, dim, routing)}, OwnReadout(classes, routing))


@architecture("scene-cnn", smallest_size=8, **DEFAULTS)
def scene_cnn(task: Task, routing: Routing) -> Network:
    """Each class takes its highest score over the image. A score sees 20 px, which is more than an object."""
    stem = nn.Sequential()
    for inputs, width, kernel, pool in [(task.channels, 16, 5, 2), (16, 32, 3, 2), (32, 64, 3, 1)]:
        conv = nn.Conv2d(inputs, width, kernel, padding="same", bias=False)
        stem.extend([conv, nn.MaxPool2d(pool), nn.BatchNorm2d(width), nn.ReLU()])
    readout = nn.Sequential(nn.Conv2d(64, len(task.classes), 1), nn.AdaptiveMaxPool2d(1), nn.Flatten())
    return Network(task, stem, {}, readout)
