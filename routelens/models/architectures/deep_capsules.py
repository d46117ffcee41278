"""The capsule networks of Venkataraman et al.: `caps1` to `caps3` for 32 px images, and the two face models."""

from typing import Any

from torch import nn

from routelens.models.inputs import Task
from routelens.models.layers import ConvCapsules, soften_first_links
from routelens.models.network import Network, ResidualCapsules
from routelens.models.parts import ActivationReadout, AsCapsules, Decoder, LinearReadout, resnet
from routelens.models.registry import architecture
from routelens.models.symmetry import P4, PLANE, Plane, side_after
from routelens.routing import Routing

FACE_DEFAULTS: dict[str, Any] = {"size": 128, "mean": [0.5], "std": [0.5], "flip": True}
# With about one input for each output, EM's Gaussians shrink onto single votes at Paik et al.'s ε, and nothing is
# learned. The same holds for the prior of variational Bayes routing.
FEW_INPUTS = {"em": {"variance_eps": 1.0}, "variational-bayes": {"prior_scatter": 64.0}}


@architecture("caps1", smallest_size=8, router_options=FEW_INPUTS, size=32)
def caps1(task: Task, routing: Routing, on: Plane = PLANE) -> Network:
    """Colour images get the wider and deeper form that the paper uses for CIFAR-10."""
    side = side_after(task.size, 3, 2, 1)
    if task.channels == 1:
        features = [*resnet(1, (16, 32), (2, 2), nn.SELU, on), on.conv(32, 128, 1), nn.SELU()]
        stem = nn.Sequential(*features, on.layer_norm(128, side), AsCapsules(8))
        stages = _stack(task, routing, side, 8, [(32, 3, 2), (16, 3, 1)], selu=True, symmetry=on)
    else:
        stem = _large_stem(task, side, 32, on)
        stages = _stack(task, routing, side, 16, [(32, 3, 2), (32, 3, 1), (32, 3, 1)], symmetry=on)
    return Network(task, stem, stages, LinearReadout(16))


@architecture("caps2", smallest_size=8, router_options=FEW_INPUTS, size=32)
def caps2(task: Task, routing: Routing) -> Network:
    side = side_after(task.size, 3, 2, 1)
    stem = _large_stem(task, side, 16, PLANE)
    stages: dict[str, nn.Module] = {}
    for number in (1, 2, 3):
        shapes = [(3, 2, 1), (3, 1, 1), (1, 2, 0)]
        layers = [ConvCapsules(16, 16, *shape, routing=routing) for shape in shapes]
        stages[f"block{number}"] = ResidualCapsules(*layers)
        side = side_after(side, 3, 2, 1)
    stages |= _stack(task, routing, side, 16, [])
    soften_first_links(stages.values())
    return Network(task, stem, stages, LinearReadout(16))


@architecture("caps3", smallest_size=8, router_options=FEW_INPUTS, size=32)
def caps3(task: Task, routing: Routing) -> Network:
    return caps1(task, routing, P4())


@architecture("face-caps1", smallest_size=16, router_options=FEW_INPUTS, **FACE_DEFAULTS)
def face_caps1(task: Task, routing: Routing, decoder: bool = False, class_gain: float = 0.1) -> Network:
    return _face_network(task, routing, (8, 8, 8, 8), decoder, class_gain)


@architecture("face-caps2", smallest_size=16, router_options=FEW_INPUTS, **FACE_DEFAULTS)
def face_caps2(task: Task, routing: Routing, decoder: bool = False, class_gain: float = 0.1) -> Network:
    return _face_network(task, routing, (8, 16, 16, 4), decoder, class_gain)


def _large_stem(task: Task, side: int, types: int, on: Plane) -> nn.Sequential:
    features = resnet(task.channels, (64, 128), (3, 4), on=on)
    return nn.Sequential(*features, on.conv(128, types * 16, 1), on.layer_norm(types * 16, side), AsCapsules(16))


def _face_network(task: Task, routing: Routing, types: tuple[int, ...], decoder: bool, class_gain: float) -> Network:
    stem, inputs, side = nn.Sequential(), task.channels, task.size
    for width, stride, activation in [(32, 1, nn.ReLU()), (32, 2, nn.ReLU()), (128, 2, nn.SELU())]:
        side = side_after(side, 3, stride)
        stem.extend([nn.Conv2d(inputs, width, 3, stride), activation, PLANE.layer_norm(width, side)])
        inputs = width
    hidden = list(zip(types, (3, 3, 5, 3), (1, 2, 1, 2), strict=True))
    stages = _stack(task, routing, side, 16, hidden)
    soften_first_links(stages.values())
    # At the paper's gain of 1 both class capsules start saturated, and stay at chance for hundreds of steps.
    nn.init.constant_(stages["classes"].get_parameter("norm.weight"), class_gain)
    return Network(
        task,
        stem.append(AsCapsules(16)),
        stages,
        ActivationReadout(),
        scores_are_lengths=routing.router_class.bounded_length,
        decoder=Decoder(task, (256, 512), mean_error=True) if decoder else None,
    )


def _stack(
    task: Task, routing: Routing, side: int, dim: int, hidden: list[tuple[int, int, int]], **shared: Any
) -> dict[str, nn.Module]:
    """Hidden layers of (types, kernel, stride), then a class layer that covers what is left of the grid.

    On images smaller than the published size, a kernel shrinks to the grid that it meets.
    """
    stages: dict[str, nn.Module] = {}
    for number, (types, kernel, stride) in enumerate(hidden, 1):
        kernel = min(kernel, side)
        stages[f"layer{number}"] = ConvCapsules(dim, types, kernel, stride, routing=routing, **shared)
        side, dim = side_after(side, kernel, stride), 16
    stages["classes"] = ConvCapsules(dim, len(task.classes), side, routing=routing, **shared)
    return stages
