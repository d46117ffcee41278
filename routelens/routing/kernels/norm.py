"""A batch norm reduced to a mean, a scale and a shift for each channel, which the fused kernels apply themselves."""

from typing import Any

import torch
from torch import Tensor, nn


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def can_fold(norm: Any, nonlinearity: nn.Module) -> bool:
    stock = type(norm) in (nn.BatchNorm2d, nn.BatchNorm3d) and type(nonlinearity) in (nn.Identity, nn.SELU)
    return stock and norm.affine and norm.track_running_stats


def folded(norm: Any, features: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """The features to go on with, and [3, channels]: norm(features + bias) is (features − mean) · scale + shift."""
    mean, variance = norm.running_mean.float() - bias.float(), norm.running_var.float()
    if norm.training:
        features, mean, variance = _moments(features)
        count = features.numel() // features.shape[1]
        with torch.no_grad():
            norm.num_batches_tracked += 1
            # Without a momentum, torch keeps the plain mean over all batches.
            share = 1 / norm.num_batches_tracked.to(norm.running_mean) if norm.momentum is None else norm.momentum
            norm.running_mean.lerp_((mean + bias).to(norm.running_mean), share)
            norm.running_var.lerp_((variance * count / max(count - 1, 1)).to(norm.running_var), share)
        mean = mean + 0 * bias.float()  # the batch's mean takes the bias away again, so its gradient is 0
    return features, torch.stack([mean, norm.weight.float() * (variance + norm.eps).rsqrt(), norm.bias.float()])


def _moments(features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if torch.compiler.is_compiling():  # the compiler fuses this gradient by itself
        variance, mean = torch.var_mean(features.float(), [0, *range(2, features.ndim)], correction=0)
        return features, mean, variance
    return _Moments.apply(features)


class _Moments(torch.autograd.Function):
    """Each channel's mean and variance. The features pass through, so that their gradient is corrected in place."""

    @staticmethod
    def forward(ctx: Any, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        # Only beside running statistics in float32 does the CPU keep that precision for bfloat16 features.
        running = features.new_zeros(2, features.shape[1], dtype=torch.float32)
        mean, variance = torch.batch_norm_update_stats(features, running[0], running[1], 0)
        ctx.save_for_backward(features, mean)
        return features.view_as(features), mean, variance

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, of_mean: Tensor, of_variance: Tensor) -> Tensor:
        features, mean = ctx.saved_tensors
        count = features.numel() // features.shape[1]
        slope = of_variance * (2 / count)
        offset = of_mean / count - slope * mean
        rows = gradient.movedim(1, -1)
        if torch.is_grad_enabled() or rows.dtype == torch.float16:  # in which so small a slope would be 0
            return torch.addcmul(rows + offset, features.movedim(1, -1), slope).movedim(-1, 1)
        rows.addcmul_(features.movedim(1, -1), slope.to(rows.dtype)).add_(offset.to(rows.dtype))
        return gradient
