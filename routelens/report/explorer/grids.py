"""Where on an image each child of a layer lies, found by disturbing the image, so that no geometry has to be known."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from torch import Tensor

from routelens.capture.adapter import LINKS, STEPS, VOTES
from routelens.capture.live import SAMPLE, LiveModel
from routelens.data.batch import Batch

BANDS = 16  # stripes across the image, and as many down it, that are disturbed one at a time
MOST_LEADING = 5  # tokens before those of the image, such as a class token and four registers
LEAST_FIT = 0.7  # the correlation between a grid and the children's measured places, below which it is not theirs
LEAST_T = 5  # Student's t of that correlation, since a few children may fit a grid by chance


@dataclass
class Grid:
    """The children that lie on a grid over the image. Several may share a cell."""

    total: int  # the layer's children, on the grid or not
    children: np.ndarray  # their numbers, with positions and inputs counted as one axis
    cells: np.ndarray  # [child, 2]: row and column of the grid
    places: np.ndarray  # [child, 2]: the middle of what the child responds to, from top and left, 0 to 1

    def thinned(self, most: int) -> Grid:
        """Every second or third row and column, and so on, until at most `most` children or one cell are left."""
        for step in range(1, self.cells.max() + 2):
            kept = (self.cells % step == self.cells.max(0) % step // 2).all(1)
            if kept.sum() <= most:
                break
        return Grid(self.total, self.children[kept], self.cells[kept], self.places[kept])


def find_grids(model: LiveModel, batch: Batch) -> dict[str, Grid]:
    """By layer. One whose children lie on no grid, as when each sees the whole image, is left out."""
    assert batch.images is not None
    height, width = batch.images.shape[2:]
    found = {name: _best_grid(places, height == width) for name, places in _measured_places(model, batch).items()}
    return {name: grid for name, grid in found.items() if grid}


def _measured_places(model: LiveModel, batch: Batch) -> dict[str, np.ndarray]:
    """[child, 2]: the mean place of the stripes whose disturbance changes the child most."""
    size = BANDS if len(model.sample) <= SAMPLE else len(model.sample)  # some models take one batch size alone
    copies = batch.take(torch.zeros(size, dtype=torch.long))
    images = batch.images
    assert images is not None
    # Noise excites every child, where a real image's blank background would leave some silent.
    low, high = float(images.min()), float(images.max())
    noise = torch.rand(2, size, *images.shape[1:], generator=torch.Generator().manual_seed(0), device="cpu")
    plain, other = (low + (high - low or 1) * noise).to(images)

    def respond(given: Tensor) -> dict[str, Tensor]:
        swapped = copies.with_inputs(lambda each: given if each is copies.images else each)
        return dict(_responses(model, swapped))

    stripes, middles = _stripes(*images.shape[2:])
    before, changes = respond(plain), dict[str, list[Tensor]]()
    for chunk in stripes.to(images.device).split(size):
        disturbed = torch.where(chunk[torch.arange(size) % len(chunk), None], other, plain)
        for name, after in respond(disturbed).items():
            if name in before and after.shape == before[name].shape:
                changes.setdefault(name, []).append((after - before[name]).square().sum(-1)[: len(chunk)].cpu())
    places = {}
    for name, parts in changes.items():
        if len(energy := torch.cat(parts).double().nan_to_num(0, 0, 0)) == len(stripes):
            # Normalisation and attention spread every change thinly over all children, so that floor is taken off.
            weights = [(each - each.amin(0)).square() for each in energy.split([len(x) for x in middles])]
            places[name] = np.stack(
                [(x @ each / each.sum(0)).numpy() for x, each in zip(middles, weights, strict=True)], 1
            )
    return places


def _responses(model: LiveModel, batch: Batch) -> Iterator[tuple[str, Tensor]]:
    """[batch, child, values] that depend on the child's own input: its votes, or else its first links that vary."""
    for name, layer in model.run(batch, None, {LINKS, STEPS, VOTES}).trace.items():
        if layer.kind == "capsules" and layer.votes is not None:
            values = layer.votes.flatten(-2)
        else:
            varied = next((each for each in layer.links if each.amax() > each.amin()), layer.links[-1])
            values = varied if layer.probabilities is None else layer.probabilities
        yield name, values.float().flatten(1, -2)


def _stripes(height: int, width: int) -> tuple[Tensor, list[Tensor]]:
    """Masks [stripe, row, column], first across and then down, and the middles of each set from 0 to 1."""
    masks, middles = [], []
    for axis, side in enumerate((height, width)):
        pixels, count = torch.arange(side, device="cpu"), min(side, BANDS)
        inside = pixels * count // side == pixels[:count, None]
        masks.append(inside.unsqueeze(2 - axis).expand(count, height, width))
        middles.append(inside.double() @ (pixels.double() + 0.5) / inside.sum(1) / side)
    return torch.cat(masks), middles


def _best_grid(measured: np.ndarray, square: bool) -> Grid | None:
    """Of all the ways to read the children's numbers as rows and columns, the one that fits their places best."""
    best, best_fit = None, LEAST_FIT
    for children, cells in _readings(len(measured), square):
        known = np.isfinite(measured[children]).all(1)
        pairs = list(zip(cells[known].T, measured[children][known].T, strict=True))
        if known.sum() < 4 or any(np.ptp(x) == 0 or np.ptp(y) < 1e-6 for x, y in pairs):
            continue
        fit = min(abs(np.corrcoef(x, y)[0, 1]) for x, y in pairs)
        if fit > best_fit and fit**2 * (known.sum() - 2) > LEAST_T**2 * (1 - fit**2):
            lines = [np.polyval(np.polyfit(x, y, 1), every) for (x, y), every in zip(pairs, cells.T, strict=True)]
            best, best_fit = Grid(len(measured), children, cells, np.stack(lines, 1).clip(0, 1)), fit
    return best


def _readings(count: int, square: bool) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The children and their cells, for each way to reshape them to [any, rows, columns, any], or its transpose."""
    for leading in range(min(MOST_LEADING + 1, count)):
        numbers = np.arange(count - leading)
        divisors = (np.flatnonzero(len(numbers) % (numbers + 1) == 0) + 1).tolist()
        shapes = zip(divisors[1:], divisors[1:], strict=True) if square else product(divisors[1:], repeat=2)
        for (rows, columns), inner in product(shapes, divisors):
            if len(numbers) % (rows * columns * inner) == 0 and (not leading or rows * columns == len(numbers)):
                cells = np.stack([numbers // (inner * columns) % rows, numbers // inner % columns], 1)
                yield from ((numbers + leading, each) for each in (cells, cells[:, ::-1]))
