"""From whatever a user gives as batches to images and labels on the model's device."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import data as torch_data

from routelens.capture import Recording
from routelens.capture.hooks import is_foreign
from routelens.capture.wrappers import Adapted, plain_images, require_module
from routelens.data.dataset import Dataset
from routelens.errors import InputError, first_line
from routelens.models import Network
from routelens.models.wrapping import unwrapped
from routelens.progress import track


def labelled(model: nn.Module, batches: Iterable[Any]) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Each batch as (images, labels or None), on the model's device. Only our own networks are given bytes."""
    require_module(model)
    if isinstance(model, Recording):
        raise model.cannot_run()
    device = next((tensor.device for tensor in model.parameters()), None)
    # What `prepare` makes of the images is its author's affair.
    wants_unit_range = isinstance(unwrapped(model), Network) and not (isinstance(model, Adapted) and model.prepare)
    empty = True
    for batch in track(_as_batches(batches), "analysing"):
        images, labels = _tensors(batch, device)
        if is_foreign(model):
            images = plain_images(images)
        if wants_unit_range and images.is_floating_point() and ((images - 0.5).abs() > 1).any():
            raise InputError(
                "the images lie far outside 0..1, and this model normalises them itself: give uint8, or 0 to 1"
            )
        if labels is not None and labels.shape != images.shape[:1]:
            raise InputError(
                f"{len(images)} images need as many class numbers, not labels of shape {list(labels.shape)}"
            )
        if len(images):
            empty = False
            yield images, labels
    if empty:
        raise InputError("there are no images to analyse")


def _as_batches(given: Any) -> Iterable[Any]:
    """A lone batch, with or without its labels, stands for a list of it."""
    if isinstance(given, Dataset):
        raise InputError("a Dataset is not in batches; give routelens.Batches(dataset)")
    if isinstance(given, torch_data.Dataset) and not isinstance(given, torch_data.IterableDataset):
        raise InputError("a Dataset is not in batches; give DataLoader(dataset, batch_size=64)")
    if isinstance(given, Tensor | np.ndarray | Mapping):
        return [given]
    if isinstance(given, str) or not (isinstance(given, Iterable) or hasattr(given, "__getitem__")):
        raise InputError(f"give batches of images, such as a list or a DataLoader, not a {type(given).__name__}")
    ranks = [getattr(each, "ndim", 0) for each in given] if isinstance(given, tuple | list) else []
    return [given] if len(ranks) == 2 and ranks[0] > ranks[1] == 1 else given


def _tensors(batch: Any, device: torch.device | None) -> tuple[Tensor, Tensor | None]:
    if isinstance(batch, Mapping):
        raise InputError("a batch must be images or (images, labels), not a dict; give ((b[X], b[Y]) for b in batches)")
    images, labels = (*batch, None, None)[:2] if isinstance(batch, tuple | list) else (batch, None)
    try:
        images = torch.as_tensor(images)
        labels = None if labels is None else torch.as_tensor(labels)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"a batch must be images or (images, labels), as tensors: {first_line(error)}") from error
    images = images.to(device)
    return images, None if labels is None else labels.to(images.device)
