"""A folder of images as a data set: one sub-folder a class, with or without train and test folders."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from routelens.data.dataset import Dataset, Split
from routelens.data.identity import SPLIT_FOLDERS, identity_of, stable_fraction
from routelens.data.images import decode_all, find_images
from routelens.data.records import ANIMAL_CLASSES, holds_animal10n, read_animal10n
from routelens.errors import InputError

TEST_SHARE = 0.1  # of a class that has no test folder; Venkataraman et al. held out 9% of MORPH
ANIMAL10N_NAME = re.compile(r"(?:training|testing)/(\d)_[^/]*")


@dataclass(frozen=True)
class Listing:
    """What a folder holds, before anything is decoded."""

    classes: tuple[str, ...]
    files: dict[Split, dict[str, int]]  # path relative to the folder -> label
    binary: dict[Path, int]  # class folders in Animal-10N's binary form -> label


def list_folder(path: Path) -> Listing:
    names = find_images(path)
    members: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    if names and all(matches := [ANIMAL10N_NAME.fullmatch(name) for name in names]):
        for match in filter(None, matches):
            members[ANIMAL_CLASSES[int(match[1])]][SPLIT_FOLDERS[match[0].partition("/")[0]]].append(match[0])
        return _split(path, members, ANIMAL_CLASSES, binary=[])

    for name in names:
        folders = PurePosixPath(name).parts[:-1]
        class_name = next((folder for folder in folders if folder.lower() not in SPLIT_FOLDERS), None)
        if class_name is None:
            raise InputError(f"{path / name} belongs to no class; put each class's images in a folder of its own")
        named_split = next((SPLIT_FOLDERS[f.lower()] for f in folders if f.lower() in SPLIT_FOLDERS), "train")
        members[class_name][named_split].append(name)
    binary = [f.name for f in path.iterdir() if f.name not in members and holds_animal10n(f)]
    classes = tuple(sorted([*members, *binary]))
    if len(classes) < 2:
        found = f"only {classes[0]!r}" if classes else "no images"
        raise InputError(f"{path} needs a folder of images for each of two or more classes; it holds {found}")
    return _split(path, members, classes, binary)


def _split(
    path: Path, members: dict[str, dict[str, list[str]]], classes: tuple[str, ...], binary: list[str]
) -> Listing:
    """Use a class's test folder, else its validation folder, else hold out some of its identities."""
    given_test = {name: splits["test"] or splits["validation"] for name, splits in members.items()}
    # One set for all classes, since a person may appear in several.
    held_out = set().union(*(_hold_out(members[name]["train"]) for name in members if not given_test[name]))
    files: dict[Split, dict[str, int]] = {"train": {}, "test": {}}
    for class_name, splits in members.items():
        train, test = splits["train"], given_test[class_name]
        if not test:
            test = [name for name in train if identity_of(name) in held_out]
            train = [name for name in train if identity_of(name) not in held_out]
        if not train:
            raise InputError(f"class {class_name!r} of {path} has too few images: none is left to train on")
        files["train"] |= dict.fromkeys(train, classes.index(class_name))
        files["test"] |= dict.fromkeys(test, classes.index(class_name))
    return Listing(classes, files, {path / name: classes.index(name) for name in sorted(binary)})


def _hold_out(names: list[str]) -> set[str]:
    """Pick about TEST_SHARE of the identities, and at least one. Adding files hardly changes the choice."""
    draws = {identity: stable_fraction(identity) for identity in map(identity_of, names)}
    limit = max(TEST_SHARE, min(draws.values(), default=0))
    return {identity for identity, draw in draws.items() if draw <= limit}


def read_folder(path: Path, split: Split, size: int | None) -> Dataset:
    """Decode one split, at `size` x `size` or, if that is None, at the size that all its images share."""
    listing = list_folder(path)
    sources: list[Path | np.ndarray] = [path / name for name in listing.files[split]]
    labels = list(listing.files[split].values())
    identities = [identity_of(name) for name in listing.files[split]]
    for folder, label in listing.binary.items():
        records = read_animal10n(folder, split).stored
        sources += list(records.transpose(0, 2, 3, 1))
        labels += [label] * len(records)
        identities += [f"{folder.name}/{index}" for index in range(len(records))]
    return Dataset(
        stored=decode_all(sources, (size, size) if size else None, f"Reading {split} images"),
        positions=np.array(labels, dtype=np.int64),
        classes=listing.classes,
        identities=np.unique(identities, return_inverse=True)[1],
    )
