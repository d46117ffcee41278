"""P1's test: does a model's face score fall when the parts of a face change places?"""

from collections.abc import Iterator
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from routelens.analyses.entropy import Entropies
from routelens.analyses.passes import passes, vet_links
from routelens.capture.wrappers import require_module
from routelens.data.dataset import at_most
from routelens.data.folders import list_folder
from routelens.data.images import decode_all
from routelens.data.sources import find_data
from routelens.errors import InputError
from routelens.models import Network, capsule_layers
from routelens.models.wrapping import unwrapped
from routelens.parts.face_parts import PARTS, parse_pairs
from routelens.parts.layout import CONTROLS, FOLDERS, counterpart
from routelens.parts.manifest import read_swapped
from routelens.parts.provenance import face_label, find_in_data
from routelens.parts.statistics import compare


def compositionality(model: nn.Module, swapped: str | Path, *, seed: int = 0, **options: Any) -> pd.DataFrame:
    """Swapped faces against each control, one row for each measure and control. `options` go to `score_faces`."""
    return summarise(score_faces(model, swapped, **options), seed)


def score_faces(
    model: nn.Module,
    swapped: str | Path,
    *,
    face_class: str | int | None = None,
    data: str | Path | None = None,
    all_faces: bool = False,
    limit: int | None = None,
    batch_size: int = 64,
    size: int | None = None,
) -> pd.DataFrame:
    """One row for each face and kind of image, without the faces that the model trained on in `data`.

    A model of your own gets RGB floats from 0 to 1, resized to `size`, and must return [batch, classes] scores.
    """
    require_module(model)
    folder = Path(swapped)
    faces = read_swapped(folder)
    if not (folder / FOLDERS["intact"]).is_dir():
        raise InputError(f"{folder} has no controls to compare with; run swap-faces without --no-controls")
    training = _training_folder(model, data, all_faces)
    faces, found_in, held_out = _unseen(faces, training, all_faces)
    if training and held_out == "yes" and not _trained_on(unwrapped(model), training):
        held_out = "unknown"
    faces = faces.iloc[at_most(np.arange(len(faces)), limit)]
    shape = model.task.image_shape[1:] if isinstance(model, Network) else (size, size) if size else None

    tables, entropies = [], Entropies()
    for kind in (*CONTROLS, "swapped"):
        rows = faces[faces.donor != ""] if kind == "donor" else faces
        if rows.empty:
            continue
        images = decode_all([folder / counterpart(output, kind) for output in rows.output], shape, "Reading faces")
        scores = _scores(model, _batches(images, batch_size), entropies if kind == "intact" else None)
        if scores.ndim != 2 or scores.shape[1] < 2 or not scores.isfinite().all():
            raise InputError("the model must return finite scores of shape [batch, classes], for 2 or more classes")
        classes = model.task.classes if isinstance(model, Network) else tuple(map(str, range(scores.shape[1])))
        label = face_label(classes, face_class, found_in)
        measures = _measures(scores.cpu().double(), label, getattr(model, "scores_are_lengths", False))
        tables.append(rows[["output", "identity", "pairs"]].assign(kind=kind, **measures))
    scored = pd.concat(tables, ignore_index=True)
    entropy_sum = entropies.table().entropy_sum.iloc[0] if entropies.runs else np.nan
    return scored.assign(face_class=classes[label], held_out=held_out, entropy=entropy_sum)


def _scores(model: nn.Module, batches: Iterator[Tensor], entropies: Entropies | None) -> Tensor:
    scores = []
    # Someone else's model is traced in any case, and may turn out to have no routing.
    for each in passes(model, batches, links=entropies is not None and bool(capsule_layers(model))):
        scores.append(each.scores)
        if entropies is not None:
            vet_links(model, each.trace)
            entropies.update(each)
    return torch.cat(scores)


def _training_folder(model: nn.Module, data: str | Path | None, all_faces: bool) -> Path | None:
    if not data and isinstance(model, Network) and (recorded := model.info.get("data_path")):
        if Path(recorded).exists():
            data = recorded
        elif not all_faces:
            raise InputError(
                f"the model was trained on {recorded}, which is not there now; give --data so that its "
                "training faces can be left out, or --all-faces"
            )
    found = find_data(Path(data)) if data else None
    if not found or found.format != "folder":
        return None
    if isinstance(model, Network) and "data_path" in model.info:
        classes = list_folder(found.path).classes
        if classes != tuple(model.task.classes):
            raise InputError(
                f"{found.path} is not the folder that the model trained on: its classes are {', '.join(classes)}, "
                f"and the model's are {', '.join(model.task.classes)}"
            )
    return found.path


def _trained_on(model: nn.Module, folder: Path) -> bool:
    """Only a checkpoint of `train` can tell: the folder is the one that it names, or holds the same images."""
    if not isinstance(model, Network) or "data_path" not in model.info:
        return False
    if folder.resolve() == Path(model.info["data_path"]).resolve():
        return True
    return find_data(folder).read("train", model.info["settings"]["size"]).digest == model.info["data_digest"]


def _unseen(faces: pd.DataFrame, data: Path | None, all_faces: bool) -> tuple[pd.DataFrame, set[str], str]:
    """The faces to score, the classes that hold them, and whether they are known to be held out."""
    if data is None:
        return faces, set(), "unknown"
    matches = find_in_data(faces, data)
    trained_on = faces.index.isin(matches.index[matches.split == "train"])
    if all_faces and trained_on.any():
        return faces, set(matches.class_name), "no"
    if trained_on.all():
        raise InputError(f"the model trained on all {len(faces):,} faces; swap its test faces, or give --all-faces")
    return faces[~trained_on], set(matches.class_name), "yes"


def _batches(images: np.ndarray, batch_size: int) -> Iterator[Tensor]:
    return (batch / 255 for batch in torch.from_numpy(images).split(batch_size))


def _measures(scores: Tensor, label: int, are_lengths: bool) -> dict[str, Any]:
    others = torch.cat([scores[:, :label], scores[:, label + 1 :]], dim=1)
    log_odds = scores[:, label] - others.logsumexp(dim=1)
    return {
        "score": log_odds.sigmoid().numpy(),  # the softmax output, which is P1's face activation
        "log_odds": log_odds.numpy(),
        "length": scores[:, label].numpy() if are_lengths else np.nan,
    }


def summarise(scored: pd.DataFrame, seed: int = 0) -> pd.DataFrame:
    """From the table of `score_faces`."""
    by_kind = dict(list(scored.set_index("output").groupby("kind")))
    rows = []
    for measure, key in {"score": "log_odds", "length": "length"}.items():
        for kind in CONTROLS:
            if kind not in by_kind or by_kind[kind][measure].isna().all():
                continue
            control = by_kind[kind]
            swapped = by_kind["swapped"].loc[control.index]
            values, keys = ((control[name].to_numpy(), swapped[name].to_numpy()) for name in (measure, key))
            counts = {"faces": len(control), "people": control.identity.nunique()}
            statistics = compare(*values, control.identity.to_numpy(), seed, ranked_by=keys)
            rows.append({"measure": measure, "control": kind, **counts, **statistics})
    return pd.DataFrame(rows).assign(**scored.iloc[0][["entropy", "face_class", "held_out"]])


def summarise_by_pair(scored: pd.DataFrame, seed: int = 0) -> pd.DataFrame:
    """`summarise` for the faces in which each pair of parts was interchanged, whatever else was."""
    pairs_of_face = scored.pairs.map(lambda text: set(map(frozenset, parse_pairs(text))))
    tables = {}
    for pair in combinations(PARTS, 2):
        chosen = [frozenset(pair) in pairs for pairs in pairs_of_face]
        if any(chosen):
            tables[":".join(pair)] = summarise(scored[chosen], seed)
    return pd.concat(tables, names=["pair"]).reset_index("pair").reset_index(drop=True)
