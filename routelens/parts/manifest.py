"""manifest.csv: what became of every image."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from routelens.csv_files import read_csv
from routelens.data.identity import person_in
from routelens.errors import InputError
from routelens.parts.layout import MANIFEST
from routelens.parts.swap import Box

if TYPE_CHECKING:  # scoring must work without dlib
    from routelens.parts.photo import PhotoResult

FACE_COLUMNS = ["face_x", "face_y", "face_width", "face_height"]
COLUMNS = ["source", "output", "status", "reason", "pairs", *FACE_COLUMNS, "person", "donor", "sha256"]
COLUMNS += ["boxes", "skipped_boxes"]
SCORING_COLUMNS = ["output", "status", "pairs", "person", "donor", "sha256"]


def manifest_table(results: list[PhotoResult], people: Mapping[str, str] | None = None) -> pd.DataFrame:
    """Without `people`, a photo shows the person in its name."""
    rows = [
        {
            "source": result.source,
            "output": result.files.get("swapped", ""),
            "status": "skipped" if result.reason else "swapped",
            "reason": result.reason,
            "pairs": result.pairs,
            **{column: result.face[n] if result.face else None for n, column in enumerate(FACE_COLUMNS)},
            "person": people.get(result.source, "") if people else person_in(result.source) or "",
            "donor": result.donor,
            "sha256": result.digest,
            "boxes": json.dumps(result.boxes, ensure_ascii=False) if result.boxes else "",
            "skipped_boxes": "; ".join(result.skipped_boxes),
        }
        for result in results
    ]
    return pd.DataFrame(rows, columns=COLUMNS, dtype=object).astype(dict.fromkeys(FACE_COLUMNS, "Int64"))


def boxes_in(cell: object) -> dict[str, Box]:
    """The parts in a cell of the column `boxes`, or none if it is missing or damaged."""
    try:
        return {part: Box(*map(int, box)) for part, box in json.loads(str(cell)).items()}
    except (ValueError, TypeError, AttributeError):
        return {}


def read_swapped(folder: Path) -> pd.DataFrame:
    """The manifest's rows for swapped faces. People may delete rows to leave faces out."""
    path = folder / MANIFEST
    if not path.is_file():
        raise InputError(f"{folder} has no {MANIFEST}; give the --out folder of a finished swap-faces or swap-parts")
    table = read_csv(path, SCORING_COLUMNS, maybe_text=["source", "boxes"])
    status = table.status.str.lower()
    if odd := set(status[table.output != ""]) - {"swapped", "skipped"}:
        raise InputError(f"{path} has the status {odd.pop()!r}; it must be swapped or skipped")
    if not (status == "swapped").any():
        raise InputError(f"{path} lists no swapped face")
    faces = table[status == "swapped"].drop_duplicates("output")
    if not (faces.sha256.str.fullmatch("[0-9a-f]{64}") & (faces.pairs != "")).all():
        raise InputError(f"{path} has a swapped row without its pairs or sha256; delete it and run the swap again")
    return faces.assign(identity=faces.person.where(faces.person != "", faces.sha256))
