"""What a person has changed in manifest.csv, so that another run keeps it."""

from pathlib import Path

import pandas as pd

from routelens.csv_files import read_csv, write_csv
from routelens.parts.layout import MANIFEST
from routelens.parts.manifest import manifest_table
from routelens.parts.photo import PhotoResult

AS_WRITTEN = ".manifest-as-written.csv"  # with every row, and without anyone's changes
KEY = ["source", "sha256"]  # a photo that was replaced is a new photo
EDITABLE = ["status", "reason", "person"]


class Curation:
    """Rows that were deleted, cells that were changed and columns that were added since the manifest was written.

    They are found by comparing it with a hidden copy. Version 0.1 kept no copy, so one is made from `earlier`.
    """

    def __init__(self, out: Path, earlier: list[PhotoResult]) -> None:
        self.out = out
        self.deleted: set[tuple[str, str]] = set()
        self.deleted_photos: set[str] = set()  # by content, so that they stay out under another name
        self.cells: dict[str, dict[tuple[str, str], str]] = {}
        if not (out / MANIFEST).exists():
            return
        if not (out / AS_WRITTEN).exists():
            write_csv(manifest_table(earlier), out / AS_WRITTEN)
        written, theirs = (
            read_csv(out / name, KEY, numbers=None).drop_duplicates(KEY).set_index(KEY)
            for name in (AS_WRITTEN, MANIFEST)
        )
        if "status" in theirs:
            theirs["status"] = theirs.status.str.lower()
        self.deleted = set(written.index) - set(theirs.index)
        self.deleted_photos = {digest for _, digest in self.deleted} - {"", *theirs.index.get_level_values("sha256")}
        for column in theirs:
            if column not in written:
                self.cells[column] = theirs[column].to_dict()
            elif column in EDITABLE:
                changed = theirs[column] != written[column].reindex(theirs.index).fillna(theirs[column])
                self.cells[column] = theirs[column][changed].to_dict()

    def people(self) -> dict[str, str]:
        """The photos whose person was filled in or changed."""
        return {source: person for (source, _), person in self.cells.get("person", {}).items()}

    def rejected(self) -> set[str]:
        """The digests of the photos that were deleted, or marked as skipped."""
        marked = {digest for (_, digest), status in self.cells.get("status", {}).items() if status != "swapped"}
        return self.deleted_photos | marked

    def write(self, manifest: pd.DataFrame) -> pd.DataFrame:
        """Apply these changes to `manifest`, then write it and return it."""
        keys = list(zip(manifest.source.map(_as_read), manifest.sha256, strict=True))
        curated = manifest.copy()
        for column, cells in self.cells.items():
            ours = manifest.get(column, [""] * len(keys))
            curated[column] = [cells.get(key, cell) for key, cell in zip(keys, ours, strict=True)]
        curated = curated.loc[[key not in self.deleted and key[1] not in self.deleted_photos for key in keys]]
        write_csv(curated, self.out / MANIFEST)
        write_csv(manifest, self.out / AS_WRITTEN)  # second, or an interruption would make new rows look deleted
        return curated


def _as_read(name: str) -> str:
    return name.encode(errors="backslashreplace").decode().strip()
