"""Which of a layer's links belong to padding, so that they never count."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from inspect import signature
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from routelens.capture.captured import CapturedBatch
from routelens.capture.trace import Trace
from routelens.data.batch import MASK, Batch
from routelens.errors import InputError

if TYPE_CHECKING:
    from routelens.capture.live import LiveModel

DECODER_IDS, DECODER_MASK = "decoder_input_ids", "decoder_attention_mask"


def with_decoder_mask(batch: Batch) -> dict[str, Any]:
    """The batch's fields with a decoder mask. Hugging Face's collators mark that padding only by negative labels."""
    ids, labels = batch.fields.get(DECODER_IDS), batch.labels
    if ids is None or labels is None or labels.shape != ids.shape:
        return batch.fields
    return {DECODER_MASK: (labels >= 0).flip(1).cumsum(1).flip(1) > 0} | batch.fields


def named_arguments(model: nn.Module, args: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call of the model by name, however they were passed."""
    return signature(model.forward).bind_partial(*args).arguments | keywords if args[1:] else keywords


def blank_padding(trace: Trace, keywords: dict[str, Any]) -> None:
    """Give a gate's padding no links. `keywords` are those of the model's call, as Hugging Face names them."""
    for name, layer in trace.items():
        mask = keywords.get(MASK)
        if "decoder" in name.split(".") and isinstance(ids := keywords.get(DECODER_IDS), Tensor):
            own = keywords.get(DECODER_MASK)
            mask = own if own is not None or mask is None else torch.ones_like(ids)
        if layer.kind == "experts" and isinstance(mask, Tensor) and mask.shape == layer.links[-1].shape[:-1]:
            padding = (mask == 0).to(layer.links[-1].device)
            links = [each.masked_fill(padding[..., None], 0) for each in layer.links] if padding.any() else layer.links
            trace[name] = replace(layer, links=links, padding=padding)


class TokenAxes:
    """Finds the axis of each layer's links that runs over the tokens: the one that shrinks when a token is removed.

    Sizes alone could mislead, as where ten tokens meet ten capsules.
    """

    def __init__(self, model: LiveModel) -> None:
        self.model = model
        self._shrinking: dict[str, list[int]] | None = None

    def mark(self, run: CapturedBatch) -> None:
        real = run.data.real_tokens
        assert real is not None
        if DECODER_IDS in run.data.fields:
            blank_padding(run.trace, with_decoder_mask(run.data))
        for name, layer in run.trace.items():
            if layer.padding is not None:
                layer.token_axis = 1 if torch.equal(layer.padding, ~real.to(layer.padding.device)) else None
                continue
            if self._shrinking is None and real.shape[1] > 1:
                self._shrinking = self._find(run)
            links = layer.links[-1]
            fitting = [axis for axis in range(1, links.ndim - 1) if links.shape[axis] == real.shape[1]]
            axes = (self._shrinking or {}).get(name, fitting)
            if len(axes) == 1 and axes[0] in fitting:
                layer.token_axis = axes[0]
            elif axes and not real.all() and links.any(-1).all():  # else the model has given its padding no links
                raise InputError(
                    f"cannot tell which inputs of layer {name!r} are padding: its links have the shape "
                    f"{list(links.shape)} for {real.shape[1]} tokens. Give batches whose examples have one length"
                )

    def _find(self, run: CapturedBatch) -> dict[str, list[int]]:
        """The axes of each layer that shrink with the tokens. It is empty if the model takes only one length."""
        assert run.data.real_tokens is not None
        rows = torch.arange(min(len(self.model.sample), len(run)))
        kept = torch.ones_like(run.data.real_tokens[rows])
        kept[:, -1] = False
        with suppress(Exception):
            shorter = self.model.run(run.data.take(rows, kept)).trace
            shapes = {name: (layer.links[-1].shape, shorter[name].links[-1].shape) for name, layer in run.trace.items()}
            return {name: [n for n in range(1, len(a) - 1) if a[n] != b[n]] for name, (a, b) in shapes.items()}
        return {}
