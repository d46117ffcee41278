"""Which faces of a swapped set a model may be scored on: those that it has not trained on."""

from pathlib import Path
from typing import Any

import pandas as pd

from routelens.data.folders import list_folder
from routelens.data.sources import find_data
from routelens.errors import InputError
from routelens.parts.provenance import among, find_in_data


def held_out_faces(
    faces: pd.DataFrame, info: dict[str, Any], classes: tuple[str, ...] | None, data: str | Path | None, all_faces: bool
) -> tuple[pd.DataFrame, set[str], str]:
    """The faces to score, the classes that hold them, and whether they are known to be held out.

    `info` and `classes` are what the model's checkpoint says, if it has one. `data` is the folder that it trained on.
    """
    recorded = info.get("training_files")
    folder = _training_folder(info, classes, data, all_faces or recorded is not None)
    if folder is None and recorded is None:
        return faces, set(), "unknown"
    matches = find_in_data(faces, folder) if folder else pd.DataFrame(columns=["split", "class_name"])
    if recorded is None:
        trained_on = faces.index.to_series().isin(matches.index[matches.split == "train"])
    else:
        trained_on = among(faces, recorded)
    # One held-out photo of a person is not new to a model that trained on another.
    trained_on = faces.identity.isin(faces.identity[trained_on])
    if all_faces and trained_on.any():
        return faces, set(matches.class_name), "no"
    if trained_on.all():
        raise InputError(f"the model trained on all {len(faces):,} faces; swap its test faces, or give --all-faces")
    certain = recorded is not None or (folder is not None and _trained_on(info, folder))
    return faces[~trained_on], set(matches.class_name), "yes" if certain else "unknown"


def _training_folder(
    info: dict[str, Any], classes: tuple[str, ...] | None, data: str | Path | None, optional: bool
) -> Path | None:
    if not data and (recorded := info.get("data_path")):
        if Path(recorded).exists():
            data = recorded
        elif not optional:
            raise InputError(
                f"the model was trained on {recorded}, which is not there now; give --data so that its "
                "training faces can be left out, or --all-faces"
            )
    found = find_data(Path(data)) if data else None
    if not found or found.format != "folder":
        return None
    if "data_path" in info:
        theirs = list_folder(found.path).classes
        if theirs != classes:
            raise InputError(
                f"{found.path} is not the folder that the model trained on: its classes are {', '.join(theirs)}, "
                f"and the model's are {', '.join(classes or ())}"
            )
    return found.path


def _trained_on(info: dict[str, Any], folder: Path) -> bool:
    """Whether the folder's training images are still those of a checkpoint that has no fingerprints of them."""
    if "data_path" not in info:
        return False
    return find_data(folder).read("train", info["settings"]["size"]).digest == info["data_digest"]
