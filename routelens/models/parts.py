"""The unrouted parts of the architectures: primary capsules, ResNet stages, read-outs and the decoder."""

from itertools import pairwise

from torch import Tensor, nn
from torch.nn.functional import one_hot

from routelens.models.inputs import Task
from routelens.models.network import Capsules
from routelens.models.symmetry import PLANE, Plane
from routelens.routing import RoutingResult
from routelens.routing.maths import best_position, length, squash


class AsCapsules(nn.Module):
    """Reads channels as capsules, type by type. With `flat`, the result has no position axes."""

    def __init__(self, dim: int, *, squashed: bool = False, flat: bool = False) -> None:
        super().__init__()
        self.dim, self.squashed, self.flat = dim, squashed, flat

    def forward(self, features: Tensor) -> Capsules:
        poses = features.movedim(1, -1).unflatten(-1, (-1, self.dim))
        poses = poses.flatten(1, -2) if self.flat else poses  # in the order row, column, type
        return Capsules(squash(poses) if self.squashed else poses)


class Block(nn.Module):
    """The ResNet basic block."""

    def __init__(self, inputs: int, width: int, stride: int, activation: type[nn.Module], on: Plane) -> None:
        super().__init__()
        self.body = nn.Sequential(
            on.conv(inputs, width, 3, stride, 1, bias=False),
            on.batch_norm(width),
            activation(),
            on.conv(width, width, 3, 1, 1, bias=False),
            on.batch_norm(width),
        )
        self.shortcut = nn.Sequential()
        if stride != 1 or inputs != width:
            self.shortcut.extend([on.conv(inputs, width, 1, stride, bias=False), on.batch_norm(width)])
        self.activation = activation()

    def forward(self, features: Tensor) -> Tensor:
        return self.activation(self.body(features) + self.shortcut(features))


def resnet(
    channels: int,
    widths: tuple[int, ...],
    depths: tuple[int, ...],
    activation: type[nn.Module] = nn.ReLU,
    on: Plane = PLANE,
    first: tuple[int, int, int] = (3, 1, 1),
) -> list[nn.Module]:
    """A convolution (`first` is its kernel, stride and padding), then stages. Each later stage halves the side."""
    inputs = widths[0]
    layers = [on.conv(channels, inputs, *first, bias=False, lift=True), on.batch_norm(inputs), activation()]
    for stage, (width, depth) in enumerate(zip(widths, depths, strict=True)):
        for index in range(depth):
            layers.append(Block(inputs, width, 2 if stage > 0 and index == 0 else 1, activation, on))
            inputs = width
    return layers


class ActivationReadout(nn.Module):
    """A class's score is the router's activation logit where it has one, else the capsule's length."""

    def forward(self, classes: RoutingResult) -> Tensor:
        return best_position(length(classes.outputs) if classes.logits is None else classes.logits)


class LinearReadout(nn.Linear):
    """One linear map, shared by the class capsules, gives their logits."""

    def __init__(self, dim: int) -> None:
        super().__init__(dim, 1)

    def forward(self, classes: RoutingResult) -> Tensor:  # type: ignore[override]
        return best_position(super().forward(classes.outputs).squeeze(-1))


class Decoder(nn.Module):
    """Rebuilds the image from one class capsule, and returns each image's squared error."""

    def __init__(self, task: Task, hidden: tuple[int, ...] = (512, 1024), *, mean_error: bool = False) -> None:
        super().__init__()
        self.image_shape = (task.channels, task.size, task.size)
        self.mean_error = mean_error
        self.layers = nn.Sequential()
        for inputs, outputs in pairwise([16 * len(task.classes), *hidden]):
            self.layers.extend([nn.Linear(inputs, outputs), nn.ReLU()])
        self.layers.extend([nn.Linear(hidden[-1], task.channels * task.size**2), nn.Sigmoid()])

    def reconstruct(self, class_poses: Tensor, labels: Tensor) -> Tensor:
        masked = class_poses.flatten(1, -2) * one_hot(labels, class_poses.shape[-2]).unsqueeze(-1)
        return self.layers(masked.flatten(1)).unflatten(1, self.image_shape)

    def forward(self, class_poses: Tensor, labels: Tensor, pixels: Tensor) -> Tensor:
        errors = (self.reconstruct(class_poses, labels) - pixels).square().flatten(1)
        return errors.mean(1) if self.mean_error else errors.sum(1)
