"""One batch in one form, from whatever a user gives as batches."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as torch_data

from routelens.data.batches import Batches
from routelens.data.dataset import Dataset, at_most
from routelens.data.text import Texts
from routelens.errors import InputError, first_line
from routelens.progress import track

LABELS, PARENTS, MASK = "labels", "parents", "attention_mask"  # the keys of a dict batch that mean something to us


@dataclass(frozen=True, repr=False)
class Batch:
    examples: Tensor  # [batch]: each example's row in its data set, or else its place among the batches
    tensor: Tensor | None = None  # the input of a batch that is no dict
    labels: Tensor | None = None  # class numbers [batch] or [batch, several]; or true and false [batch, classes]
    fields: dict[str, Any] = field(default_factory=dict)  # all of a dict batch but its labels
    dataset: Dataset | None = None  # where it is known
    texts: Texts | None = None  # the same, for passages of text

    def __len__(self) -> int:
        return len(self.examples)

    def __repr__(self) -> str:
        return f"<Batch of {len(self)}>"

    @property
    def real_tokens(self) -> Tensor | None:
        """[batch, tokens]: false at padding."""
        mask = self.fields.get(MASK)
        return None if mask is None else mask != 0

    @property
    def images(self) -> Tensor | None:
        """Its first input of shape [batch, channels, rows, columns]."""
        return next((x for x in (self.tensor, *self.fields.values()) if isinstance(x, Tensor) and x.ndim == 4), None)

    @property
    def shapes(self) -> list[torch.Size]:
        """The shape of each input of one example."""
        return [each.shape[1:] for each in (self.tensor, *self.fields.values()) if isinstance(each, Tensor)]

    def with_inputs(self, change: Callable[[Tensor], Tensor]) -> Batch:
        tensor, fields = _mapped(self.tensor, change), _mapped(self.fields, change)
        return replace(self, tensor=tensor, fields=fields)

    def to(self, device: torch.device | None) -> Batch:
        moved = self.with_inputs(lambda tensor: tensor.to(device))
        return replace(moved, labels=_mapped(self.labels, lambda labels: labels.to(device)))

    def take(self, rows: Tensor, tokens: Tensor | None = None) -> Batch:
        """The examples `rows`. Values given for each token are kept only where `tokens` [rows, tokens] is true."""

        def part(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: part(each) for name, each in value.items()}
            if isinstance(value, list | tuple) and len(value) == len(self):
                return [value[row] for row in rows.tolist()]
            if not isinstance(value, Tensor) or value.shape[:1] != (len(self),):
                return value
            by_token = tokens is not None and value.shape[1:2] == tokens.shape[1:]
            return keep_tokens(value[rows], tokens, 1) if by_token else value[rows]

        labels = self.labels[rows] if self.labels is not None and self.labels.dtype == torch.bool else part(self.labels)
        return replace(
            self, examples=self.examples[rows], tensor=part(self.tensor), labels=labels, fields=part(self.fields)
        )


def concatenated(batches: list[Batch]) -> Batch:
    """The inputs of batches of the same `shapes`, as one batch without labels."""
    first = batches[0]
    names = [name for name, value in first.fields.items() if isinstance(value, Tensor) and value.ndim]
    fields = first.fields | {name: torch.cat([each.fields[name] for each in batches]) for name in names}
    tensor = None if first.tensor is None else torch.cat([each.tensor for each in batches if each.tensor is not None])
    return Batch(torch.cat([each.examples for each in batches]), tensor, None, fields, first.dataset)


def keep_tokens(values: Tensor, tokens: Any, axis: int) -> Tensor:
    """Cut `axis` of `values` down to where `tokens` [batch, tokens] is true. Every example must keep as many."""
    return values.movedim(axis, 1)[tokens].unflatten(0, (len(values), -1)).movedim(1, axis)


def _mapped(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, dict):
        return {name: _mapped(each, change) for name, each in value.items()}
    return change(value) if isinstance(value, Tensor) else value


def read_batches(given: Any) -> Iterator[Batch]:
    """`given` is a data set, batches, or one batch. It is read once."""
    if isinstance(given, Batch) or (isinstance(given, list) and given and isinstance(given[0], Batch)):
        yield from given if isinstance(given, list) else [given]
        return
    batches, seen = _iterable(given), 0
    dataset, texts, labels_of = dataset_behind(batches), dataset_behind(batches, Texts), LabelReader()
    for each in track(batches, "analysing"):
        inputs, *labels = each if isinstance(each, tuple | list) and each else (each,)
        if isinstance(inputs, Mapping):
            tensor, fields = None, {str(name): _field(value) for name, value in inputs.items()}
            labels += [fields.pop(LABELS)] if LABELS in fields else []
        else:
            tensor, fields = _tensor(inputs), {}
            _refuse_a_mask_as_labels(tensor, labels)
        sizes = [len(value) for value in (tensor, *fields.values()) if isinstance(value, Tensor) and value.ndim]
        if not sizes:
            raise InputError("a batch must hold a tensor with a row for each example")
        if MASK in fields and getattr(fields[MASK], "ndim", 0) != 2:
            raise InputError(f"{MASK} must be a tensor [batch, tokens] that is 0 at padding")
        if size := sizes[0]:
            rows = batches.rows[seen : seen + size] if isinstance(batches, Batches) else np.arange(seen, seen + size)
            seen += size
            if dataset is not None and isinstance(batches, Batches) and batches.dataset is dataset:
                fields |= {key: torch.from_numpy(parents[rows]) for key, parents in dataset.parents.items()}
            yield Batch(torch.tensor(rows), tensor, labels_of(labels, size), fields, dataset, texts)
    if not seen:
        raise InputError("there are no examples to analyse")


def first_batches(given: Any, examples: int | None) -> list[Batch]:
    """Copies of the batches that hold the first `examples`, or of all. A loader's random generator is restored."""
    if isinstance(whole := _iterable(given), Batches) and whole is not given:  # a data set may be sorted by class
        given = Batches(given, rows=at_most(whole.rows, examples))
    if isinstance(given, torch_data.DataLoader):  # with persistent workers, it would share one iterator with training
        given = copy(given)
        given._iterator = None
    generators = {getattr(each, "generator", None) for each in (given, getattr(given, "sampler", None))}
    states = {each: each.get_state() for each in generators if isinstance(each, torch.Generator)}
    kept: list[Batch] = []
    for batch in read_batches(given):
        room = len(batch) if examples is None else examples - sum(map(len, kept))
        kept.append(batch.take(torch.arange(min(room, len(batch)))).with_inputs(Tensor.detach))
        if examples is not None and room <= len(batch):
            break
    for generator, state in states.items():
        generator.set_state(state)
    return kept


def dataset_behind(batches: Any, kind: type = Dataset) -> Any:
    """Our own data set of that `kind` that `batches` draws from, through any `DataLoader` or `Subset`, or None."""
    while isinstance(batches, Batches | torch_data.DataLoader | torch_data.Subset):
        batches = batches.dataset
    return batches if isinstance(batches, kind) else None


class LabelReader:
    """Reads labels in the form that the first batch had, so that a later batch cannot be read another way."""

    def __init__(self) -> None:
        self.form = ""

    def __call__(self, given: list[Any], size: int) -> Tensor | None:
        parts = [_tensor(each) for each in given if each is not None]
        if not parts:
            return None
        for part in parts:
            fits = part.shape[:1] == (size,) and part.ndim <= (2 if len(parts) == 1 else 1)
            if not fits or (part != part.long()).any():
                raise InputError(
                    f"the labels of {size} examples must be whole class numbers, one or a row for each, "
                    f"not {str(part.dtype).removeprefix('torch.')} of shape {list(part.shape)}"
                )
        if len(parts) > 1:
            return torch.stack(parts, 1).long()
        labels = parts[0].squeeze(1) if parts[0].ndim == 2 else parts[0]
        if labels.ndim == 1:
            return labels.long()
        flags = bool(((labels == 0) | (labels == 1)).all())
        one_hot = flags and labels.dtype != torch.bool and bool((labels.sum(1) == 1).all())
        self.form = self.form or ("one-hot" if one_hot else "flags" if flags else "numbers")
        if (self.form == "one-hot" and not one_hot) or (self.form == "flags" and not flags):
            raise InputError(
                f"the first batch's labels looked like {self.form} rows, and a later one's do not; give several labels "
                "for an example as a bool tensor [batch, classes], or as (inputs, first, second)"
            )
        return labels.argmax(1) if self.form == "one-hot" else labels.bool() if self.form == "flags" else labels.long()


def _iterable(given: Any) -> Iterable[Any]:
    if isinstance(given, torch_data.Dataset) and not isinstance(given, torch_data.IterableDataset):
        return Batches(given)
    if isinstance(given, Tensor | np.ndarray | Mapping):
        return [given]
    if isinstance(given, str) or not (isinstance(given, Iterable) or hasattr(given, "__getitem__")):
        raise InputError(f"give batches of examples, such as a list or a DataLoader, not a {type(given).__name__}")
    first, *rest = given if isinstance(given, tuple | list) and given else [None]
    return [given] if rest and all(_could_label(first, each) for each in rest) else given


def _refuse_a_mask_as_labels(inputs: Tensor, labels: list[Any]) -> None:
    """A mask that was taken for labels would never reach the model, and padding would then be counted."""
    are_tokens = inputs.ndim == 2 and inputs.dtype in (torch.int32, torch.int64)
    for each in labels if are_tokens else ():
        if isinstance(each, Tensor) and each.shape == inputs.shape and ((each == 0) | (each == 1)).all():
            raise InputError(
                f"the second part of a batch of tokens could be a mask or labels; give a dict, with the key {MASK!r} "
                f"or {LABELS!r}"
            )


def _could_label(inputs: Any, labels: Any) -> bool:
    """Whether `labels` could be the labels of `inputs`. Another batch would have the same axes and number type."""
    axes, label_axes = getattr(inputs, "ndim", 0), getattr(labels, "ndim", 0)
    return 0 < label_axes < axes or (label_axes == axes == 2 and labels.dtype != inputs.dtype)


def _field(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return torch.as_tensor(value) if value.dtype.kind in "biuf" else value.tolist()
    return value


def _tensor(value: Any) -> Tensor:
    try:
        return torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError) as error:
        message = f"a batch must be inputs, (inputs, labels) or a dict, as tensors: {first_line(error)}"
        raise InputError(message) from error
