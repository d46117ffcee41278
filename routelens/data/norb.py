"""smallNORB. Each image of a stereo pair is its own sample, resized to 48 px as in both papers."""

from pathlib import Path

import numpy as np
import torch

from routelens.data.binary import check_paired, check_size, checked_labels, opened, read_array, read_rest
from routelens.data.dataset import Dataset, Split
from routelens.data.transforms import fitted
from routelens.errors import InputError

CLASSES = ("animal", "human", "plane", "truck", "car")
MAGIC = {"u1": 0x1E3D4C55, "<i4": 0x1E3D4C54}
SIDE = 48


def read_matrix(path: Path, dtype: str, axes: int) -> np.ndarray:
    with opened(path) as file:
        if read_array(file, "<i4", [2], path).tolist() != [MAGIC[dtype], axes]:
            raise InputError(f"{path} is not a smallNORB file of {'labels' if axes == 1 else 'images'}")
        sizes = read_array(file, "<i4", [max(3, axes)], path).tolist()  # the header always has three or more
        return read_rest(file, dtype, sizes[:axes], path)


def _find(folder: Path, split: Split, kind: str) -> Path:
    pattern = f"smallnorb-*-{split}ing-{kind}.mat"
    found = [*folder.glob(pattern), *folder.glob(f"{pattern}.gz")]
    if not found:
        raise InputError(f"{folder} has no file {pattern}.gz")
    return found[0]


def read_smallnorb(folder: Path, split: Split) -> Dataset:
    labels = checked_labels(read_matrix(_find(folder, split, "cat"), "<i4", 1), CLASSES, folder)
    pairs = read_matrix(_find(folder, split, "dat"), "u1", 4)
    check_paired(pairs, labels, folder)
    check_size(pairs.shape[0] * pairs.shape[1] * SIDE**2, folder)
    small = [fitted(chunk.float(), SIDE, "resize").round().byte() for chunk in torch.from_numpy(pairs).split(512)]
    views = pairs.shape[1]
    images = torch.cat(small).view(-1, 1, SIDE, SIDE).numpy()
    return Dataset(images, labels.repeat(views), CLASSES, identities=np.arange(len(labels)).repeat(views))
