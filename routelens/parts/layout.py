"""Where everything lies in a swapped set."""

import hashlib
import os
from pathlib import Path
from posixpath import splitext

from routelens.data.images import IMAGE_SUFFIXES

MANIFEST = "manifest.csv"
CONTACT_SHEET = "contact_sheet.png"
CONTROLS = ("intact", "in_place", "donor", "blanked")
FOLDERS = {"swapped": "images"} | {control: f"controls/{control}" for control in CONTROLS}
FORMATS = {"jpg": (".jpg", ".jpeg"), "png": (".png",)}


def output_path(source: str, kind: str, image_format: str) -> str:
    """The source's own path under the folder for `kind`, with a suffix added where the format changes.

    No two sources get one name: a.jpg stays, a.png becomes a.png.jpg, and a.png.jpg becomes a.png.jpg.jpg.
    """
    stem, suffix = splitext(source.lower())
    keep = suffix in FORMATS[image_format] and splitext(stem)[1] not in IMAGE_SUFFIXES
    # The manifest must be able to spell the name, even one that is not valid UTF-8.
    name = os.fsencode(source).decode(errors="backslashreplace")
    return f"{FOLDERS[kind]}/{name}" + ("" if keep else f".{image_format}")


def counterpart(output: str, kind: str) -> str:
    """The image of another kind that goes with a swapped image."""
    return FOLDERS[kind] + output.removeprefix(FOLDERS["swapped"])


def file_digest(path: Path) -> str:
    """A hash of the file, by which a photo is recognised under any name, such as in a model's training data."""
    return hashlib.sha256(path.read_bytes()).hexdigest()
