"""Convolutions over the plane, or over p4: the plane with four rotations (Cohen and Welling, 2016).

Features are [batch, channel, row, column] on the plane and [batch, channel, rotation, row, column] on p4.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, layer_norm, pad


def _convolve(features: Tensor, filters: Tensor, bias: Tensor | None, stride: int, padding: int) -> Tensor:
    if filters.shape[-1] == 1 and stride > 1:
        # The same sum without a stride. With one, torch 2.13 corrupts the CPU's heap in the backward pass when there
        # are few channels and they are last in memory.
        # Slicing with channels last gives the gradient that order too. Mixed orders slow every layer before this one.
        kept = pad(features, [padding] * 4).movedim(-3, -1)[..., ::stride, ::stride, :]
        return conv2d(kept.movedim(-1, -3), filters, bias)
    if padding and min(features.shape[-2:]) < filters.shape[-1]:
        # In bfloat16, torch 2.13 leaves the gradient unwritten on the CPU for weights that meet nothing but padding.
        return conv2d(pad(features, [padding] * 4), filters, bias, stride)
    return conv2d(features, filters, bias, stride, padding)


class PlaneConv(nn.Conv2d):
    def forward(self, features: Tensor, biased: bool = True) -> Tensor:
        return _convolve(features, self.weight, self.bias if biased else None, self.stride[0], int(self.padding[0]))


class P4Conv(nn.Module):
    """Applies each filter in four rotations. With `lift`, the input is an image with no rotation axis."""

    def __init__(
        self, inputs: int, outputs: int, kernel: int, stride: int, padding: int, bias: bool, lift: bool
    ) -> None:
        super().__init__()
        self.stride, self.padding = stride, padding
        bound = (inputs * kernel**2) ** -0.5
        shape = (outputs, inputs, 1 if lift else 4, kernel, kernel)
        self.weight = nn.Parameter(torch.empty(shape).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(outputs).uniform_(-bound, bound)) if bias else None

    def forward(self, features: Tensor, biased: bool = True) -> Tensor:
        turned = [self.weight.rot90(turns, (3, 4)).roll(turns, 2) for turns in range(4)]
        filters = torch.stack(turned, 1).flatten(2, 3).flatten(0, 1)
        bias = self.bias.repeat_interleave(4) if biased and self.bias is not None else None
        return _convolve(features.flatten(1, -3), filters, bias, self.stride, self.padding).unflatten(1, (-1, 4))


class LayerNorm(nn.LayerNorm):
    """Leaves channels last in memory. The stock module copies its input to the other order, and the gradient back."""

    def forward(self, features: Tensor) -> Tensor:
        weight, bias = self.weight.movedim(0, -1), self.bias.movedim(0, -1)
        return layer_norm(features.movedim(1, -1), weight.shape, weight, bias, self.eps).movedim(-1, 1)


class Plane:
    """Makes the layers of an ordinary convolutional network."""

    axes: tuple[int, ...] = ()  # sizes of the axes between channel and row

    def conv(
        self,
        inputs: int,
        outputs: int,
        kernel: int,
        stride: int = 1,
        padding: int = 0,
        *,
        bias: bool = True,
        lift: bool = False,
    ) -> nn.Module:
        return PlaneConv(inputs, outputs, kernel, stride, padding, bias=bias)

    def batch_norm(self, channels: int) -> nn.Module:
        return nn.BatchNorm2d(channels)

    def max_pool(self, kernel: int, stride: int, padding: int = 0) -> nn.Module:
        return nn.MaxPool2d(kernel, stride, padding)

    def layer_norm(self, channels: int, side: int) -> nn.Module:
        """As in Venkataraman et al.: over all of an image's features, with a scale and shift for each element."""
        return LayerNorm([channels, *self.axes, side, side])


class P4(Plane):
    """Makes the same layers on p4. Rotations share biases and batch norm, and pooling is spatial only."""

    axes = (4,)

    def conv(
        self,
        inputs: int,
        outputs: int,
        kernel: int,
        stride: int = 1,
        padding: int = 0,
        *,
        bias: bool = True,
        lift: bool = False,
    ) -> nn.Module:
        return P4Conv(inputs, outputs, kernel, stride, padding, bias, lift)

    def batch_norm(self, channels: int) -> nn.Module:
        return nn.BatchNorm3d(channels)

    def max_pool(self, kernel: int, stride: int, padding: int = 0) -> nn.Module:
        return nn.MaxPool3d((1, kernel, kernel), (1, stride, stride), (0, padding, padding))


PLANE = Plane()


def side_after(side: int, kernel: int, stride: int = 1, padding: int = 0) -> int:
    return (side + 2 * padding - kernel) // stride + 1
