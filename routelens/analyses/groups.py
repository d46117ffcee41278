"""Splitting a batch into the groups that `by=` names."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from routelens.capture.captured import CapturedBatch
from routelens.capture.scores import label_names
from routelens.data.text import FILE
from routelens.errors import InputError, NotApplicable, unknown

BY_LABEL, BY_CORRECT, BY_EXAMPLE = GROUPINGS = "label", "correct", "example"


def split(run: CapturedBatch, by: str | None) -> Iterator[tuple[Any, CapturedBatch]]:
    """Yield each group's name with its part of the batch. A group comes in several parts if its lengths differ."""
    if by is None:
        yield from ((None, part) for part in run.parts())
        return
    values = _values(run, by)
    for group in dict.fromkeys(values.ravel().tolist()):
        yield from ((group, part) for part in run.parts(torch.from_numpy(values == group)))


def _values(run: CapturedBatch, by: str) -> np.ndarray:
    """The group of each example [batch], or of each token [batch, tokens]."""
    fields, labels = run.data.fields, run.data.labels
    if by == BY_EXAMPLE:
        return run.examples
    if by == BY_CORRECT:
        return run.correct
    if by not in fields and by != BY_LABEL:
        raise unknown("grouping", by, [*GROUPINGS, *fields])
    if (values := fields.get(by, fields.get(FILE) if labels is None else labels)) is None:
        raise NotApplicable('by="label" needs labels: give batches of (inputs, labels)')
    by_token = isinstance(values, Tensor) and values.ndim == 2 and _has_tokens(run, values.shape[1])
    if (
        by == BY_LABEL
        and isinstance(values, Tensor)
        and values.ndim == 2
        and (values.dtype == torch.bool or not by_token)
    ):
        return label_names(values, values.shape[1] if values.dtype == torch.bool else int(values.max()) + 1)
    array = values.numpy(force=True) if isinstance(values, Tensor) else np.array(values)
    if array.shape[:1] != (len(run),) or (array.ndim != 1 and not by_token):
        raise InputError(f"by={by!r} needs one value for each example or token, not the shape {list(array.shape)}")
    if array.dtype.kind == "f" and np.isnan(array).any():
        raise InputError(f"by={by!r} holds NaN, which names no group")
    return array


def _has_tokens(run: CapturedBatch, length: int) -> bool:
    if run.data.real_tokens is not None:
        return run.data.real_tokens.shape[1] == length
    return any(layer.kind == "experts" and layer.links[-1].shape[-2] == length for layer in run.trace.values())
