"""The part swap within a study: it is made once, from just the faces that the runs are scored on."""

import shutil
from pathlib import Path

import numpy as np

from routelens.analyses.compositionality import score_faces, summarise
from routelens.data.folders import list_folder
from routelens.data.images import read_image, resize
from routelens.data.sources import FoundData
from routelens.files import replacing
from routelens.models import Network
from routelens.parts.layout import MANIFEST, counterpart
from routelens.parts.manifest import read_swapped
from routelens.parts.provenance import face_label
from routelens.settings import Settings
from routelens.training.setup import split_data


def swap_held_out_faces(data: FoundData, settings: Settings, folder: Path) -> Path:
    """Returns the swapped set, which is made in `folder` unless it is there."""
    from routelens.parts.folder import swap_faces  # late: the workers that score faces need no dlib

    swapped, photos = folder / "swapped", folder / "held-out"
    if (swapped / MANIFEST).exists():
        return swapped
    listing = list_folder(data.path)
    label = face_label(listing.classes, None, set())
    names = list(listing.files["train" if settings.validation else "test"])
    _, scored = split_data(settings, data)
    for name in (names[row] for row in scored.rows if scored.dataset.labels[row] == label):
        (photos / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(data.path / name, photos / name)
    swap_faces(photos, swapped, workers=None)
    return swapped


def face_metrics(model: Network, swapped: Path, limit: int | None) -> dict[str, float]:
    table = summarise(score_faces(model, swapped, all_faces=True, limit=limit))
    intact = table[table.control == "intact"].set_index("measure")
    row, lengths = intact.loc["score"], {"intact_length": intact.control_mean["length"]} if len(intact) > 1 else {}
    scores = {"intact": row.control_mean, "swapped": row.swapped_mean, "fall": 100 * row.fall, "auroc": row.auroc}
    in_place = table[(table.control == "in_place") & (table.measure == "score")].control_mean.item()
    scores["fall_in_place"] = 100 * (1 - in_place / row.control_mean)
    return scores | lengths | {"template": row.template_auroc, "patches": row.patches_auroc}


def write_example(swapped: Path, path: Path) -> None:
    """The first face beside its swap, as an array."""
    output = read_swapped(swapped).output.iloc[0]
    pair = [read_image(swapped / counterpart(output, kind)) for kind in ("intact", "swapped")]
    with replacing(path) as file:
        np.save(file, np.stack([resize(image, 128, 128) for image in pair]))
