"""The four CNNs that Venkataraman et al. compare with capsule networks on faces."""

from torch import nn

from routelens.models.architectures.deep_capsules import FACE_DEFAULTS
from routelens.models.inputs import Task
from routelens.models.network import Network
from routelens.models.parts import resnet
from routelens.models.registry import architecture
from routelens.models.symmetry import P4, PLANE, Plane, side_after
from routelens.routing import Routing

# (channels, kernel, stride); no channels means max pooling.
PLAIN_LAYERS = [
    *[(32, 3, 1), (32, 3, 2), (0, 3, 2)],
    *[(32, 5, 1), (64, 3, 1), (0, 3, 2)],
    *[(64, 3, 1), (0, 3, 1), (64, 5, 1), (0, 3, 1)],
]


@architecture("cnn1", smallest_size=16, loss="margin", **FACE_DEFAULTS)
@architecture("cnn2", smallest_size=16, loss="cross-entropy", **FACE_DEFAULTS)
def plain_cnn(task: Task, routing: Routing, on: Plane = PLANE) -> Network:
    stem, inputs, side = nn.Sequential(), task.channels, task.size
    for index, (width, kernel, stride) in enumerate(PLAIN_LAYERS):
        kernel = min(kernel, side)  # for images smaller than the published 128 px
        if width:
            stem.extend([on.conv(inputs, width, kernel, stride, lift=index == 0), on.batch_norm(width), nn.ReLU()])
        else:
            stem.append(on.max_pool(kernel, stride))
        inputs, side = width or inputs, side_after(side, kernel, stride)
    features = inputs * side**2 * max(on.axes, default=1)
    return Network(task, stem.append(nn.Flatten()), {}, nn.Linear(features, len(task.classes)))


@architecture("cnn3", smallest_size=16, loss="margin", **FACE_DEFAULTS)
def residual_cnn(task: Task, routing: Routing) -> Network:
    stem = nn.Sequential(*resnet(task.channels, (16, 32, 64, 128, 256), (2,) * 5, first=(1, 2, 0)), nn.Flatten())
    side = -(-task.size // 32)
    readout = nn.Sequential(nn.Linear(256 * side**2, 128), nn.Linear(128, len(task.classes)))
    return Network(task, stem, {}, readout)


@architecture("cnn4", smallest_size=16, loss="margin", **FACE_DEFAULTS)
def p4_cnn(task: Task, routing: Routing) -> Network:
    return plain_cnn(task, routing, P4())
