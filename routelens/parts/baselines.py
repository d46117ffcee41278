"""Two scorers that know nothing of parts. What they pass is no evidence that a model does."""

from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import conv2d, normalize

from routelens.data.dataset import at_most
from routelens.data.images import read_image, resize
from routelens.parts.layout import counterpart
from routelens.parts.manifest import FACE_COLUMNS, boxes_in
from routelens.parts.swap import Box

FILTERS = 64
FACE_SIDE = 64  # pixels
MOST_TYPICAL = 200  # intact faces that show what is typical
RIDGE = 1e-3  # of each filter's variance is added to it, so that few faces still give a distance
BATCH = 16


def template(images: Tensor) -> Tensor:
    """The pixels, less their mean and at length 1, so that a product of two is their correlation."""
    pixels = images.flatten(1) / 255
    return normalize(pixels - pixels.mean(1, keepdim=True))


def patches(images: Tensor) -> Tensor:
    """The mean response to each of some random 3×3 filters, which keeps nothing of where things are."""
    windows = (images.shape[2] - 2) * (images.shape[3] - 2)
    crops = (_without_plain_border(each) for each in images.split(2))
    return torch.cat([conv2d(each / 128 - 1, _filters()).relu_().sum((2, 3)) for each in crops]) / windows


def _without_plain_border(images: Tensor) -> Tensor:
    """The filters give 0 on one colour, and most of an image of tiles is grey."""
    differs = (images != images[..., :1, :1]).flatten(0, 1).numpy()
    rows, columns = (np.flatnonzero(differs.any((0, axis))) for axis in (2, 1))
    if not len(rows):
        return images
    return images[..., max(rows[0] - 2, 0) : rows[-1] + 3, max(columns[0] - 2, 0) : columns[-1] + 3]


@cache
def _filters() -> Tensor:
    filters = torch.from_numpy(np.random.RandomState(0).randn(FILTERS, 3, 3, 3)).float()
    return filters - filters.mean((2, 3), keepdim=True)


BASELINES: dict[str, Callable[[Tensor], Tensor]] = {"template": template, "patches": patches}


def blind_scores(folder: Path, faces: pd.DataFrame, kinds: dict[str, pd.DataFrame]) -> dict[str, dict[str, np.ndarray]]:
    """For the rows of each kind of image, how typical of intact faces each baseline finds them.

    The people are split in two, and each half is scored against the other. One person alone gets NaN.
    """
    half = pd.Series(pd.factorize(faces.identity)[0] % 2, faces.index)
    scores = {kind: {name: np.full(len(rows), np.nan) for name in BASELINES} for kind, rows in kinds.items()}
    for side in (0, 1) if half.any() else ():
        others = faces[half != side]
        typical = torch.cat(list(_faces(folder, others.iloc[at_most(np.arange(len(others)), MOST_TYPICAL)], "intact")))
        mean_face, responses = normalize(template(_centred(typical)).mean(0), dim=0), patches(typical).double()
        usual, covariance = responses.mean(0), responses.T.cov(correction=0)
        precision = (covariance + (RIDGE * covariance.diag() + 1e-12).diag()).inverse()
        for kind, rows in kinds.items():
            places = np.flatnonzero(half[rows.index] == side)
            for start, images in enumerate(_faces(folder, rows.iloc[places], kind)):
                batch = places[start * BATCH : (start + 1) * BATCH]
                scores[kind]["template"][batch] = (template(_centred(images)) * mean_face).sum(1).numpy()
                unusual = patches(images) - usual
                scores[kind]["patches"][batch] = -((unusual[:, None] * precision).sum(2) * unusual).sum(1).numpy()
    return scores


def _centred(images: Tensor) -> Tensor:
    """Without their mean colour, which says more of the light and the skin than of where things are."""
    return images - images.float().mean((2, 3), keepdim=True)


def _faces(folder: Path, rows: pd.DataFrame, kind: str) -> Iterator[Tensor]:
    """Batches of the images, each cut to its parts. Hair and background would make the baselines too easy to beat."""
    for start in range(0, len(rows), BATCH):
        crops = []
        for row in rows.iloc[start : start + BATCH].to_dict("records"):
            image = read_image(folder / counterpart(row["output"], kind))
            if boxes := boxes_in(row.get("boxes")):
                image = Box.around(boxes.values()).clipped(image).of(image)
            elif all(pd.notna(row.get(column)) for column in FACE_COLUMNS):  # version 0.1 kept only the face's box
                x, y, width, height = (int(row[column]) for column in FACE_COLUMNS)
                image = Box(x + width // 8, y + height // 8, width * 3 // 4, height * 3 // 4).clipped(image).of(image)
            crops.append(resize(image, FACE_SIDE, FACE_SIDE))
        yield torch.from_numpy(np.stack(crops)).permute(0, 3, 1, 2)
