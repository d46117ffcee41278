"""What a kernel is compiled for, and how it finds its way through the votes."""

from typing import NamedTuple

import torch
from torch import Tensor


class Form(NamedTuple):
    inputs: int
    outputs: int
    dim: int
    rule: str = "dynamic"  # see `rules`
    normalised: bool = False  # votes are (given − mean) · scale + shift, channel by channel
    selu: bool = False  # and then SELU of that
    started: bool = False  # attention's sums start from a given value

    @property
    def channels(self) -> int:
        return self.outputs * self.dim


def by_position(votes: Tensor) -> Tensor:
    """[..., inputs, outputs, dim] as [batch, positions, inputs, channels]: a view, for the layers' votes."""
    return votes.reshape(
        votes.shape[0] if votes.ndim > 3 else 1, -1, votes.shape[-3], votes.shape[-2] * votes.shape[-1]
    )


def dense(votes: Tensor) -> Tensor:
    """`by_position` votes with adjacent channels and no gaps, so that their gradient can have the same strides."""
    like = torch.empty_like(votes, device="meta")
    fits = all(a == b or size == 1 for a, b, size in zip(votes.stride(), like.stride(), votes.shape, strict=True))
    return votes if fits and votes.stride(-1) == 1 else votes.contiguous()


def layout(votes: Tensor, unit: int = 1) -> dict[str, int]:
    """Of `dense` votes. Strides are counted in `unit` elements."""
    batch, positions = votes.shape[:2]
    strides = zip(("batch_stride", "position_stride", "input_stride"), votes.stride(), strict=False)
    return {"count": batch * positions, "positions": positions} | {name: stride // unit for name, stride in strides}
