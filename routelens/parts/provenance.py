"""Finding the photos of a swapped set in a model's data: their class, and whether it trained on them."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path

import pandas as pd

from routelens.data.folders import list_folder
from routelens.data.identity import person_in
from routelens.errors import InputError, unknown
from routelens.parts.layout import file_digest
from routelens.progress import track

FACE_CLASS_NAMES = {"face", "faces", "morph"}
FINGERPRINT = 12  # hexadecimal digits: among 100,000 training files, a chance match is one in a billion


def fingerprints(data: Path, rows: Iterable[int]) -> set[str]:
    """What a checkpoint keeps of those `rows` of a folder's training files: a short hash of each, and of its person."""
    names = dict(enumerate(list_folder(data).files["train"]))  # the rows of binary files come after these
    chosen = [names[row] for row in rows if row in names]
    return {_fingerprint(key) for name in chosen for key in (file_digest(data / name), person_in(name)) if key}


def among(faces: pd.DataFrame, known: str) -> pd.Series:
    """Which `faces` match one of the `known` fingerprints by content or by person. Spaces separate fingerprints."""
    prints = set(known.split())
    return faces.sha256.map(_fingerprint).isin(prints) | faces.person.map(_fingerprint).isin(prints)


def _fingerprint(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()[:FINGERPRINT]


def find_in_data(faces: pd.DataFrame, data: Path) -> pd.DataFrame:
    """The `split` and `class_name` of each file in `data` that is one of `faces`, or shows the same person.

    The index is that of `faces`, repeated or absent as the matches are.
    """
    listing = list_folder(data)
    files = [(name, split, label) for split, labels in listing.files.items() for name, label in labels.items()]
    places = {
        (key, split, listing.classes[label])
        for name, split, label in track(files, "Looking for the faces in the model's data")
        for key in filter(None, (file_digest(data / name), person_in(name)))
    }
    by_key = pd.DataFrame(sorted(places), columns=["key", "split", "class_name"]).set_index("key")
    return pd.concat([faces.sha256, faces.person]).to_frame("key").join(by_key, on="key", how="inner")


def face_label(classes: Sequence[str], given: str | int | None, found_in: set[str]) -> int:
    """The class that was named, else the one that the photos are in, else the one that is plainly for faces."""
    if given is not None:
        if str(given) in classes:
            return classes.index(str(given))
        if str(given).isdecimal() and int(given) < len(classes):
            return int(given)
        raise unknown("class", str(given), classes)
    candidates = found_in or {name for name in classes if name.lower() in FACE_CLASS_NAMES}
    if len(candidates) != 1 or not candidates <= set(classes):
        raise InputError(f"cannot tell which class is the faces; give --face-class, one of: {', '.join(classes)}")
    return classes.index(min(candidates))
