"""What an analysis is given: one batch, as the model ran it at one iteration count."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from routelens.capture.scores import answers, class_scores, flags, label_names
from routelens.capture.trace import Trace
from routelens.data.batch import PARENTS, Batch
from routelens.devices import in_float64
from routelens.errors import NotApplicable, NotFinite

if TYPE_CHECKING:
    from routelens.capture.adapter import Adapter


@dataclass(repr=False, eq=False)
class CapturedBatch:
    """One batch as the model ran it at one iteration count. It is what `Analysis.update` is given.

    - `trace`: a dict of each routed layer's `LayerTrace`, by the layer's name. Padding has been cut out.
    - `iterations`: the count that was asked for, or None for the model's own.
    - `data.fields`: the other keys of a dict batch.

    `len(batch)` is the number of examples.
    """

    model: Adapter
    data: Batch
    iterations: int | None  # the count that was asked for; None for the model's own
    output: Any  # what the model returned, for the `whole` batch
    trace: Trace
    reusable: dict[str, Any] = field(default_factory=dict)  # outputs of the model's parts, which spare a rerun work
    links_only: bool = False  # it is the first steps of a longer run, so it has no outputs
    part_of: tuple[CapturedBatch, Tensor] | None = None  # the batch that these examples are from, and their rows in it

    def __len__(self) -> int:
        return len(self.data)

    def __repr__(self) -> str:
        return f"<CapturedBatch of {len(self)}: {', '.join(self.trace) or 'no routed layer'}>"

    @property
    def whole(self) -> CapturedBatch:
        """The batch as the model ran it, before it was split into groups and lengths."""
        return self if self.part_of is None else self.part_of[0]

    @property
    def examples(self) -> np.ndarray:
        """Each example's row in its data set, or else its position among all the batches."""
        return self.data.examples.numpy()

    @property
    def parents(self) -> Any:
        """Each input's true parent, or -1, where the batch gives them."""
        return self.data.fields.get(PARENTS)

    @cached_property
    def scores(self) -> Tensor:
        """The class scores [batch, classes]."""
        if self.part_of is not None:
            return self.whole.scores[self.part_of[1]]
        scores = class_scores(self.output, self.trace)
        if len(scores) != len(self):
            raise NotApplicable(f"the model gave scores of shape {list(scores.shape)} for {len(self)} examples")
        return scores

    @property
    def labels(self) -> Tensor | None:
        """The true classes, numbered as the `scores` are. None if the data has none, or the model has other classes."""
        try:
            return self.required_labels()
        except NotApplicable as reason:
            self.model.note("" if self.data.labels is None else f"The labels are not used: {reason}.")
            return None

    def required_labels(self) -> Tensor:
        """Return `labels`, or raise `NotApplicable` if there are none.

        The shape is `[batch]`. With several labels for an example, it is `[batch, several]`, or booleans `[batch,
        classes]`.
        """
        labels = self.data.labels
        if labels is None:
            raise NotApplicable("this analysis needs labels: give batches of (inputs, labels)")
        classes = None
        with suppress(NotApplicable):
            classes = self.scores.shape[-1]
        places = self.model.classes.places(labels, self.data.dataset, classes)
        self.model.note(self.model.classes.caveat(self.data.dataset))
        return places

    @cached_property
    def truth(self) -> np.ndarray:
        """Each example's true class, or text such as `"3+5"` where it has several."""
        labels, classes = self.required_labels(), self.scores.shape[-1]
        return label_names(labels, classes)

    @cached_property
    def predictions(self) -> np.ndarray:
        """The model's answer for each example, in the same form as `truth`."""
        if self.scores.isnan().any():
            raise NotFinite("the model's scores are NaN: look for NaN in the inputs and weights")
        return answers(self.scores, self.labels)

    @property
    def correct(self) -> np.ndarray:
        """For each example, whether the model's answer is wholly right."""
        return self.truth == self.predictions

    def cross_entropy(self) -> Tensor:
        """Return the cross-entropy of the scores, taken as logits, summed over the examples."""
        scores = in_float64(self.scores)  # In float32, a sure answer would have no gradient.
        labels = self.required_labels().to(scores.device)
        if labels.ndim == 1:
            return cross_entropy(scores, labels, reduction="sum")
        return binary_cross_entropy_with_logits(scores, flags(labels, scores.shape[-1]).double(), reduction="sum")

    def first_steps(self, count: int) -> CapturedBatch:
        """Return this batch with only the links of its first `count` iterations, and no outputs."""
        trace = {name: layer.first_steps(count) for name, layer in self.trace.items()}
        return replace(self, iterations=count, output=None, trace=trace, links_only=True)

    def parts(self, chosen: Tensor | None = None) -> Iterator[CapturedBatch]:
        """Yield the `chosen` examples `[batch]` or tokens `[batch, tokens]` without padding, a part for each length."""
        tokens = self.data.real_tokens
        if chosen is not None and chosen.ndim == 2:
            tokens = chosen if tokens is None else tokens & chosen.to(tokens.device)
            chosen = None
        rows = torch.arange(len(self)) if chosen is None else chosen.cpu().nonzero()[:, 0]
        if tokens is None or tokens.all():
            yield self if len(rows) == len(self) else self._part(rows, None)
            return
        lengths = tokens.sum(1).cpu()[rows]
        for length in lengths[lengths > 0].unique():
            yield self._part(rows[lengths == length], tokens[rows[lengths == length]])

    def _part(self, rows: Tensor, tokens: Tensor | None) -> CapturedBatch:
        trace = {name: layer.take(rows, tokens) for name, layer in self.trace.items()}
        return replace(self, data=self.data.take(rows, tokens), trace=trace, part_of=(self, rows))
