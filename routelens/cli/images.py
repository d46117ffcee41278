"""Images that a command needs beside those that it scores. Imports torch: load it late."""

import logging
import os
from contextlib import suppress
from copy import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from routelens.cli.subject import Subject, open_subject
from routelens.data.batches import Batches
from routelens.data.dataset import at_most
from routelens.data.images import read_image, resize
from routelens.errors import InputError

REFERENCE_IMAGES = 256


def set_reference_aside(subject: Subject, inputs: dict[str, Any]) -> Batches | None:
    """Training images. Where those are the ones being scored, or there are none, some are taken out of `subject`."""
    if inputs.get("split") != "train":
        training: dict[str, Any] = {**inputs, "split": "train", "limit": REFERENCE_IMAGES}
        logging.disable(logging.WARNING)  # whatever there is to say of the model has been said
        try:
            with suppress(InputError):
                return open_subject(**training).batches
        finally:
            logging.disable(logging.NOTSET)
    scored, reference = subject.batches, copy(subject.batches)
    reference.rows = at_most(scored.rows, min(REFERENCE_IMAGES, len(scored.rows) // 4))
    if not len(reference.rows):
        return None
    scored.rows = scored.rows[[row not in reference.rows for row in scored.rows]]
    subject.caption += f", less {len(reference.rows)} set aside for reference"
    return reference


def chosen_images(subject: Subject, files: tuple[Path, ...], rows: tuple[int, ...] = ()) -> dict[str, Tensor]:
    """Images [channels, rows, columns] by title, as the model's data has them. By default, the first of its data."""
    dataset = subject.batches.dataset
    channels, height, width = dataset.images.shape[1:]
    images = {}
    for file in files:
        pixels = torch.from_numpy(resize(read_image(file), height, width).copy()).permute(2, 0, 1) / 255
        if channels not in (1, 3):
            raise InputError(f"the model's images have {channels} channels, which no image file has; give --index")
        title = os.path.relpath(file, os.path.commonpath([each.absolute().parent for each in files]))
        images[title] = pixels if channels == 3 else pixels.mean(0, keepdim=True)
    for row in rows or ([] if files else [0]):
        if row >= len(dataset):
            raise InputError(f"--index {row} is beyond the split, whose images are 0..{len(dataset) - 1}")
        images[f"image {row}"] = torch.from_numpy(dataset.images[row].copy())
    return images
