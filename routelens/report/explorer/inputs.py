"""An example as the explorer shows it: its picture or tokens, its class, and where a layer's children lie on it."""

import io
from base64 import b64encode
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from routelens.analyses.parse.truth import is_map, true_parents
from routelens.capture.captured import CapturedBatch
from routelens.capture.scores import answers
from routelens.data.dataset import class_numbers
from routelens.data.scenes import POSE, are_scenes
from routelens.data.text import FILE
from routelens.data.transforms import unit_range
from routelens.drawing import as_rgb
from routelens.errors import NotApplicable
from routelens.report.explorer.grids import Grid

MOST_CHILDREN, MOST_TOKENS = 1200, 256  # of one layer
PICTURE_SIDE = 160  # pixels at most
PLACE_BINS = 6  # along each side; children that move about are compared with those in the same bin


@dataclass
class Children:
    """Those of one layer that are shown, for a batch. What is usual for a child is the mean over those with its key."""

    layout: str  # "text", "points", "parts", "grid", or "list" where their places are not known
    numbers: np.ndarray  # [child], with positions and inputs counted as one axis
    keys: Tensor  # [batch, child]
    places: np.ndarray | None = None  # [batch, child, 2], from top and left, 0 to 1

    def drawn(self, batch: CapturedBatch, name: str, row: int) -> dict[str, Any]:
        layer = batch.trace[name]
        found = {"layout": self.layout, "numbers": self.numbers.tolist(), "total": layer.links[-1][0, ..., 0].numel()}
        if self.places is not None:
            found["places"] = self.places[row].astype(float).round(3).tolist()
        if self.layout == "parts":
            found["kinds"] = self.keys[row].tolist()
        with suppress(NotApplicable, KeyError):
            if not is_map(parents := true_parents(batch)[name], layer) and layer.kind != "slots":
                found["truth"] = parents[row].flatten()[self.numbers].tolist()
        return found


def children_of(batch: CapturedBatch, name: str, grid: Grid | None) -> Children:
    layer, ids, parts = batch.trace[name], token_ids(batch), batch.data.tensor
    shape = layer.links[-1].shape[:-1]
    numbers = np.arange(min(shape[1:].numel(), MOST_CHILDREN))
    # A decoder's gate has tokens of its own, whose padding is known but is not the batch's.
    if ids is not None and ids.shape == shape and (layer.padding is None or layer.token_axis):
        return Children("text", numbers[:MOST_TOKENS], ids[:, :MOST_TOKENS].cpu().long())
    if layer.places is not None and batch.data.images is not None:
        places = layer.places[:, numbers].cpu().float()
        row, column = (places * PLACE_BINS).long().clamp(0, PLACE_BINS - 1).unbind(-1)
        return Children("points", numbers, row * PLACE_BINS + column, places.numpy())
    if parts is not None and are_scenes(parts) and parts.shape[:2] == shape:
        parts = parts[:, numbers].cpu().float()
        points = torch.stack([-parts[..., 1], parts[..., 0]], -1)  # y runs up in a scene, and down on a page
        low, high = points.amin(1, keepdim=True), points.amax(1, keepdim=True)
        places = 0.5 + 0.88 * (points - (low + high) / 2) / (high - low).amax(2, keepdim=True).clamp_min(1e-6)
        return Children("parts", numbers, parts[..., POSE:].argmax(-1), places.numpy())
    if grid and grid.total == shape[1:].numel():
        keys = torch.from_numpy(grid.children).expand(len(batch), -1)
        return Children("grid", grid.children, keys, np.broadcast_to(grid.places, (*keys.shape, 2)))
    return Children("list", numbers, -1 - torch.from_numpy(numbers).expand(len(batch), -1))  # no grid has these keys


def token_ids(batch: CapturedBatch) -> Tensor | None:
    ids = batch.data.fields.get("input_ids", batch.data.tensor)
    return ids if isinstance(ids, Tensor) and ids.ndim == 2 and not ids.is_floating_point() else None


def noun_for(batch: CapturedBatch) -> str:
    if token_ids(batch) is not None:
        return "passage"
    return "image" if batch.data.images is not None else "scene" if are_scenes(batch.data.tensor) else "example"


def input_of(batch: CapturedBatch, row: int, tokenizer: Any) -> dict[str, Any]:
    if (ids := token_ids(batch)) is not None:
        tokenizer = batch.data.texts.tokenizer if tokenizer is None and batch.data.texts else tokenizer
        numbers = ids[row, :MOST_TOKENS].tolist()
        return {"tokens": [f" {each} " for each in numbers] if tokenizer is None else _pieces(tokenizer, numbers)}
    if batch.data.images is None:
        return {}
    pixels = as_rgb(unit_range(batch.data.images[row]).float().permute(1, 2, 0).numpy(force=True))
    picture, file = Image.fromarray((255 * pixels).round().astype(np.uint8)), io.BytesIO()
    picture.thumbnail((PICTURE_SIDE, PICTURE_SIDE))
    picture.save(file, "png")
    return {"picture": b64encode(file.getvalue()).decode(), "aspect": picture.height / picture.width}


def _pieces(tokenizer: Any, ids: list[int]) -> list[str]:
    """What each token adds to the text. Alone, a token may lose its space, or be a part of a character."""
    pieces, done = [], 0
    for end in range(1, len(ids) + 1):
        text = tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False)
        text = text.rstrip("\ufffd") if end < len(ids) else text
        pieces.append(text[done:])
        done = max(done, len(text))
    return pieces


def classes_of(batch: CapturedBatch) -> list[str]:
    """The name of each example's class, or of its file. It is blank where there is neither."""
    data, labels = batch.data, batch.data.labels
    if FILE in data.fields:
        return [str(each) for each in data.fields[FILE]]
    if labels is None or _are_targets(batch):
        return [""] * len(batch)
    known = data.dataset.classes if data.dataset else batch.model.classes.names or ()
    names = dict(zip(class_numbers(known), known, strict=True)) if known else {}
    rows = [row.nonzero() if labels.dtype == torch.bool else row[row >= 0] for row in labels.cpu()]
    return [_joined(names.get(each, str(each)) for each in sorted(row.flatten().tolist())) for row in rows]


def score_names(batch: CapturedBatch) -> list[str]:
    classes, data = batch.scores.shape[-1], batch.data.dataset
    known = batch.model.classes.names or (data.classes if data else ())
    return list(known if len(known) == classes else map(str, range(classes)))


def answers_of(batch: CapturedBatch) -> list[str]:
    """The model's answers, in the words of `classes_of`."""
    names, said = score_names(batch), answers(batch.scores, None if _are_targets(batch) else batch.data.labels)
    return [_joined(names[int(each)] for each in str(row).split("+") if each != "none") for row in said]


def parent_names(batch: CapturedBatch) -> dict[str, list[str]]:
    """By layer, where the parents are the classes: those of the last layer, or of all layers in turn."""
    names, (last, layer) = score_names(batch), [*batch.trace.items()][-1]
    sizes = {name: each.links[-1].shape[-1] for name, each in batch.trace.items()}
    if batch.model.foreign:  # as many parents as classes may be a coincidence, so they must give the model's answers
        active = layer.activations
        same = active is not None and active.shape == batch.scores.shape
        return {last: names} if same and active.argmax(-1).equal(batch.scores.argmax(-1)) else {}  # type: ignore[union-attr]
    if sum(sizes.values()) == len(names):
        each = iter(names)
        return {name: [next(each) for _ in range(size)] for name, size in sizes.items()}
    return {last: names} if sizes[last] == len(names) else {}


def _are_targets(batch: CapturedBatch) -> bool:
    """Whether the labels are a language model's, with one for each token."""
    ids, labels = token_ids(batch), batch.data.labels
    return ids is not None and labels is not None and labels.shape == ids.shape and labels.dtype != torch.bool


def _joined(names: Iterable[str]) -> str:
    return " + ".join(names) or "none"
