"""CIFAR-10 and Animal-10N in their binary forms: batch files of fixed-size records."""

import tarfile
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from routelens.data.binary import check_size, checked_labels, read_array, undamaged
from routelens.data.dataset import Dataset, Split
from routelens.errors import InputError

CIFAR_ARCHIVE, CIFAR_FOLDER = "cifar-10-binary.tar.gz", "cifar-10-batches-bin"
CIFAR_RECORD = np.dtype([("label", "u1"), ("image", "u1", (3, 32, 32))])
CIFAR_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")

ANIMAL_RECORD = np.dtype([("id", ">u4"), ("label", ">u4"), ("image", "u1", (3, 64, 64))])
ANIMAL_CLASSES = (
    *("cat", "lynx", "wolf", "coyote", "cheetah"),
    *("jaguar", "chimpanzee", "orangutan", "hamster", "guinea pig"),
)
BATCH_NAMES = {"train": "data_batch_[0-9].bin", "test": "test_batch.bin"}


def batch_files(folder: Path, split: Split) -> list[Path]:
    return sorted(folder.glob(BATCH_NAMES[split]))


def holds_animal10n(folder: Path) -> bool:
    """Both sets use the same file names. Only Animal-10N's records have a 4-byte label under 10 at offset 4."""
    files = batch_files(folder, "test") + batch_files(folder, "train")
    if not files or (size := files[0].stat().st_size) % ANIMAL_RECORD.itemsize or not size:
        return False
    return bool(np.fromfile(files[0], ANIMAL_RECORD, count=16)["label"].max() < len(ANIMAL_CLASSES))


def read_cifar10(path: Path, split: Split) -> Dataset:
    """From the archive, its unpacked folder, or a folder that holds either."""
    inner = next((path / name for name in (CIFAR_FOLDER, CIFAR_ARCHIVE) if (path / name).exists()), path)
    return _read(inner, split, CIFAR_RECORD, CIFAR_CLASSES)


def read_animal10n(path: Path, split: Split) -> Dataset:
    return _read(path, split, ANIMAL_RECORD, ANIMAL_CLASSES)


def _read(path: Path, split: Split, record: np.dtype, classes: tuple[str, ...]) -> Dataset:
    batches, total = {}, 0
    with undamaged(path):
        for name, size, file in _batches(path, split):
            check_size(total := total + size, path)
            if size % record.itemsize:
                raise InputError(
                    f"{name} is cut short or of another kind: its {size:,} bytes are not a whole number of records"
                )
            batches[name] = read_array(file, "u1", [size], name).view(record)
    if not batches:
        raise InputError(f"{path} holds no {BATCH_NAMES[split]}; of CIFAR-10, only the binary version is read")
    ordered = [batches[name] for name in sorted(batches)]
    labels = checked_labels(np.concatenate([batch["label"] for batch in ordered]), classes, path)
    return Dataset(np.concatenate([batch["image"] for batch in ordered]), labels, classes)


def _batches(path: Path, split: Split) -> Iterator[tuple[str, int, Any]]:
    """The name, size and open file of each batch. An archive is read in place."""
    if path.is_dir():
        for batch in batch_files(path, split):
            with batch.open("rb") as file:
                yield str(batch), batch.stat().st_size, file
        return
    with tarfile.open(path) as archive:
        for member in archive:
            check_size(member.offset + member.size, path)
            if member.isfile() and fnmatch(PurePosixPath(member.name).name, BATCH_NAMES[split]):
                yield f"{member.name} in {path}", member.size, archive.extractfile(member)
        # Read to the end, where gzip checks its CRC.
        archive.fileobj.read(2**20)
