"""Converting between a model's own order of axes and ours."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import prod

import torch
from torch import Tensor

from routelens.capture.discover.graph import Span

Axis = tuple[Span, ...]  # the spans that merge into one axis of ours, outermost first


@dataclass(frozen=True)
class Layout:
    """Our axes: [batch, *positions, inputs, outputs] for links, and [batch, *positions, outputs, dim] for sums."""

    axes: tuple[Axis, ...]
    repeats: Axis = ()  # the model's tensor holds the same values all along these
    offset: int = 0

    @classmethod
    def of(cls, batch: Span, positions: Iterable[Span], rows: Iterable[Span], columns: Iterable[Span]) -> Layout:
        return cls(((batch,), *((span,) for span in positions), tuple(rows), tuple(columns)))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(prod(span.size for span in axis) for axis in self.axes)

    @property
    def spans(self) -> Axis:
        return tuple(span for axis in self.axes for span in axis)

    def at_positions(self, sizes: tuple[int, ...]) -> Layout:
        """This layout with position axes of those `sizes`, along which the links do not vary."""
        return replace(self, axes=(self.axes[0], *((Span(size, 0),) for size in sizes), *self.axes[-2:]))

    def read(self, tensor: Tensor) -> Tensor:
        ours = self._view(tensor.contiguous(), self.spans).reshape(self.shape)
        return ours.to(torch.promote_types(ours.dtype, torch.float32))  # bfloat16 rounds 0.999 to 1

    def write(self, tensor: Tensor, values: Tensor) -> Tensor:
        """A copy of `tensor` that holds `values`. Along an axis that it lacks, only the first value is kept."""
        spans = (*self.spans, *self.repeats)
        values = values.reshape([span.size for span in self.spans] + [1] * len(self.repeats))
        first = tuple(slice(None) if span.stride else 0 for span in spans)
        copy = tensor.clone(memory_format=torch.contiguous_format)
        self._view(copy, tuple(span for span in spans if span.stride)).copy_(values[first])
        return torch.empty_like(tensor).copy_(copy)  # with its own strides, which decide how later sums round

    def repeats_agree(self, tensor: Tensor) -> bool:
        """Whether the values really are the same along `repeats`, judged on the first example."""
        copies = self._view(tensor.contiguous(), (*self.repeats, *self.spans[1:]))
        return torch.allclose(copies, copies[(0,) * len(self.repeats)], rtol=1e-4, atol=1e-7, equal_nan=True)

    def _view(self, tensor: Tensor, spans: Axis) -> Tensor:
        sizes, strides = [span.size for span in spans], [span.stride for span in spans]
        return tensor.as_strided(sizes, strides, tensor.storage_offset() + self.offset)
