"""A user's own arrays, in an .npz file."""

from pathlib import Path

import numpy as np

from routelens.data.binary import check_paired, opened_zip, read_npy
from routelens.data.dataset import Dataset, Split
from routelens.errors import InputError

SPLIT_KEYS = [("x_{}", "y_{}"), ("{}_images", "{}_labels"), ("images_{}", "labels_{}"), ("{}_x", "{}_y")]
WHOLE_KEYS = [("images", "labels"), ("x", "y")]
TEST_SHARE = 0.2


def read_npz(path: Path, split: Split) -> Dataset:
    with opened_zip(path) as archive:
        keys = {name.lower().removesuffix(".npy"): name for name in archive.namelist()}

        def array(key: str) -> np.ndarray:
            return read_npy(archive, keys[key])

        for image_key, label_key in SPLIT_KEYS + WHOLE_KEYS:
            if image_key.format(split) in keys and label_key.format(split) in keys:
                break
        else:
            raise InputError(
                f"{path} has no {split} data: it needs the arrays x_{split} and y_{split}, or images and labels, "
                f"but holds {', '.join(keys) or 'none'}"
            )
        images, labels = array(image_key.format(split)), _labels(array(label_key.format(split)), path)
        label_keys = {label_key.format(each) for each in ("train", "test")} & keys.keys()
        names = np.unique(np.concatenate([_labels(array(key), path) for key in label_keys]))

    images = _pixels(_channels_first(images, path), path)
    check_paired(images, labels, path)
    whole = Dataset(images, np.searchsorted(names, labels).astype(np.int64), tuple(map(str, names)))
    if (image_key, label_key) in SPLIT_KEYS:
        return whole
    kept, held_out = whole.partition(TEST_SHARE)
    rows = kept if split == "train" else held_out
    return Dataset(whole.stored[rows], whole.positions[rows], whole.classes)


def _labels(labels: np.ndarray, path: Path) -> np.ndarray:
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    if labels.ndim != 1:
        raise InputError(f"{path} must have one label for each image, not labels of shape {list(labels.shape)}")
    if labels.dtype.kind in "US":
        return labels.astype(str)
    if labels.dtype.kind not in "biuf" or not (np.isfinite(labels).all() and (labels == labels // 1).all()):
        raise InputError(f"the labels in {path} must be whole numbers or text")
    return labels.astype(np.int64)


def _channels_first(images: np.ndarray, path: Path) -> np.ndarray:
    if images.ndim == 3 and images.size:
        return images[:, None]
    if images.ndim == 4 and images.size and min(images.shape[1], images.shape[3]) <= 4:
        return images if images.shape[1] <= images.shape[3] else images.transpose(0, 3, 1, 2)
    raise InputError(
        f"the images in {path} have shape {list(images.shape)}; they must be [image, row, column], "
        "or have up to 4 channels on the second or last axis"
    )


def _pixels(images: np.ndarray, path: Path) -> np.ndarray:
    """uint8 where that loses nothing, else float32 from 0 to 1."""
    if images.dtype == np.uint8:
        return np.ascontiguousarray(images)
    if images.dtype.kind not in "biuf":
        raise InputError(f"the images in {path} must be numbers, not {images.dtype}")
    low, high = images.min(), images.max()
    if low >= 0 and high <= 1:
        return np.ascontiguousarray(images, np.float32)
    if low >= 0 and high <= 255 and np.array_equal(images, whole := images.astype(np.uint8)):
        return np.ascontiguousarray(whole)
    raise InputError(f"the pixels in {path} run from {low:g} to {high:g}; save them as uint8, or as floats from 0 to 1")
