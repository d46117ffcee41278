"""What a file's path says of its person and its split, and draws that depend on names alone."""

import hashlib
import os
import re

MORPH_NAME = re.compile(r"0*(\d+)_\d+[MF]\d+\.", re.IGNORECASE)  # <person>_<picture><sex><age>.JPG
SPLIT_FOLDERS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["test", "testing"], "test"),
    **dict.fromkeys(["val", "valid", "validation"], "validation"),
}


def person_in(name: str) -> str | None:
    """The person that a file's name gives, as MORPH's names do."""
    match = MORPH_NAME.match(name.rpartition("/")[2])
    return f"person {match[1]}" if match else None


def identity_of(name: str) -> str:
    """Files with one identity are kept on one side of a split, and resampled together."""
    return person_in(name) or name


def stable_fraction(*keys: object) -> float:
    """A number in [0, 1) that looks random, but depends on `keys` alone."""
    digest = hashlib.sha256(os.fsencode("\0".join(map(str, keys)))).digest()
    return int.from_bytes(digest[:6]) / 2**48
