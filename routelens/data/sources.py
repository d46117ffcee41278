"""From what `--data` says, a name or a path, to decoded images."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from routelens.data import idx, records
from routelens.data.arrays import read_npz
from routelens.data.catalogue import SOURCES
from routelens.data.dataset import Dataset, Split
from routelens.data.download import cache_folder, fetch
from routelens.data.generated import GENERATORS, generator_of, is_generated
from routelens.data.norb import read_smallnorb
from routelens.errors import InputError, unknown
from routelens.files import write_text

SYSTEM_FOLDER = Path("/usr/share/datasets")  # where Debian puts Fashion-MNIST
READERS = {
    "idx": idx.read_idx_set,
    "cifar10": records.read_cifar10,
    "animal10n": records.read_animal10n,
    "smallnorb": read_smallnorb,
    "npz": read_npz,
}


@dataclass(frozen=True)
class FoundData:
    """A data set that was found on disk, or a generated one, whose `path` is its name or the set it is made from."""

    path: Path
    format: str
    name: str | None  # in the catalogue, if it is there

    @property
    def defaults(self) -> dict[str, Any]:
        return SOURCES[self.name].defaults if self.name in SOURCES else {}

    @property
    def title(self) -> str:
        return self.name or self.path.name

    def read(self, split: Split, size: int | None = None) -> Dataset:
        """`size` is the side at which a folder's images are stored. Other formats keep their own."""
        if split not in ("train", "test"):
            raise unknown("split", split, ("train", "test"))
        if self.format == "generated":
            generator = generator_of(self.title)
            made_from = [idx.read_idx_set(self.path, split)] if hasattr(generator, "made_from") else []
            dataset = generator.read(split, *made_from)
        elif self.format in READERS:
            dataset = READERS[self.format](self.path, split)
        else:
            from routelens.data.folders import read_folder  # late: only folders need an image decoder

            dataset = read_folder(self.path, split, size)
        canvas = SOURCES[self.name].canvas if self.name in SOURCES else 0
        dataset = replace(dataset, name=self.title, split=split).moved(canvas=canvas)
        return self.as_tested(dataset) if split == "test" else dataset

    def as_tested(self, dataset: Dataset) -> Dataset:
        """With the rotation and shift that this set gives its test images."""
        return dataset.moved(rotate=self.defaults.get("test_rotate"), shift=self.defaults.get("test_shift"))


def load_data(
    data: str | Path,
    split: Split = "test",
    *,
    data_dir: str | Path | None = None,
    size: int | None = None,
    rotate: float | None = None,
    shift: int | None = None,
    seed: int = 0,
) -> Dataset:
    """Load one split of a data set.

    - `data`: a name such as `"sample"`, `"mnist"`, `"cifar10"` or `"scenes"`, or the path of a folder or an `.npz`
      file. A named set is downloaded if it is missing.
    - `split`: `"test"` or `"train"`.
    - `data_dir`: where named sets are kept; by default, `$ROUTELENS_DATA` or the user's cache folder.
    - `size`: the side, in pixels, to which the images of a folder are resized.
    - `rotate`, `shift`: rotate each image by up to this many degrees, and shift it by up to this many pixels. They
      replace the set's own rotation and shift of test images.
    - `seed`: decides each image's rotation and shift.

    Returns a torch `Dataset` of `(image, label)` pairs, which every analysis takes as its `batches`.
    """
    return find_data(data, data_dir).read(split, size).moved(rotate=rotate, shift=shift, seed=seed)


def is_named(data: str) -> bool:
    """Whether `data` is the name of a set, and not a path."""
    return data in SOURCES or is_generated(data)


def find_data(data: str | Path, data_dir: str | Path | None = None, *, download: bool = True) -> FoundData:
    if isinstance(data, str) and is_generated(data):
        made_from = getattr(generator_of(data), "made_from", None)  # This also refuses a bad option.
        path = find_data(made_from, data_dir, download=download).path if made_from else Path(data)
        return FoundData(path, "generated", data)
    if isinstance(data, str) and data in SOURCES:
        path = _named_folder(data, data_dir or os.environ.get("ROUTELENS_DATA"), download)
        return FoundData(path, _identified(path).format, data)
    path = Path(data).expanduser().absolute()
    if not path.exists():
        is_bare_word = Path(data).name == str(data) and not path.suffix
        if is_bare_word:
            raise unknown("data set", str(data).partition(":")[0], [*SOURCES, *GENERATORS])
        raise InputError(f"no data at {data}")
    return _identified(path)


def _identified(path: Path) -> FoundData:
    if path.is_file():
        if path.suffix.lower() == ".npz":
            return FoundData(path, "npz", None)
        if "cifar" in path.name.lower() or path.name.endswith((".tar.gz", ".tgz")):
            return FoundData(path, "cifar10", "cifar10")
        raise InputError(f"{path} is not a data set: give a folder, an .npz file or CIFAR-10's binary archive")
    if any(path.glob("*idx[13]-ubyte*")):
        return FoundData(path, "idx", idx.idx_name(path))
    if records.holds_animal10n(path):
        return FoundData(path, "animal10n", None)
    if any(path.glob("*_batch*.bin")) or any(
        (path / n).exists() for n in (records.CIFAR_ARCHIVE, records.CIFAR_FOLDER)
    ):
        return FoundData(path, "cifar10", "cifar10")
    if any(path.glob("smallnorb-*.mat*")):
        return FoundData(path, "smallnorb", "smallnorb")
    return FoundData(path, "folder", None)


def _named_folder(name: str, data_dir: str | Path | None, download: bool) -> Path:
    """The folder of a named set, with whatever it lacks downloaded."""
    if name == "sample":
        return Path(__file__).parent / "sample"
    source = SOURCES[name]
    if data_dir:
        root = Path(data_dir).expanduser().absolute()
        found = _identified(root) if root.is_dir() else None
        holds_it_directly = found and found.format != "folder" and source.folder in (found.name, root.name)
        folder = root if holds_it_directly and not (root / source.folder).is_dir() else root / source.folder
    elif (SYSTEM_FOLDER / source.folder).is_dir():
        folder = SYSTEM_FOLDER / source.folder
    else:
        folder = cache_folder() / source.folder
    unpacked = any(folder.glob("*_batch*.bin")) or (folder / records.CIFAR_FOLDER).is_dir()
    for file, checksum in source.checksums.items():
        # Some copies of MNIST have a dot where the original has "-idx".
        if not unpacked and not any(folder.glob(f"{file.removesuffix('.gz').replace('-idx', '?idx')}*")):
            if not download:
                raise InputError(f"{name} has not been downloaded yet")
            fetch(source.url + file, checksum, folder / file)
    return folder


def remember_place(data: FoundData, digest: int) -> None:
    """Note in the user's cache where a named set lies. A checkpoint has only its name, so as to reveal no path."""
    with suppress(ImportError, OSError):
        if data.name != "sample" and data.path.is_absolute():
            write_text(cache_folder() / "places" / str(digest), str(data.path))


def last_seen_at(digest: int) -> Path | None:
    with suppress(ImportError, OSError):
        return Path((cache_folder() / "places" / str(int(digest))).read_text(encoding="utf-8"))
    return None
