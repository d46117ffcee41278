"""Batches for evaluation and for training."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from routelens.data.dataset import Dataset
from routelens.data.transforms import DRAWS
from routelens.devices import free_memory, sent
from routelens.errors import InputError, first_line


class Batches:
    """A data set's batches, in order. Unlike a generator, it can be iterated many times.

    - `dataset`: what `load_data` or `load_text` returns, or any torch `Dataset` with a length.
    - `batch_size`: the number of examples in a batch. The last batch may have fewer.
    - `rows`: the examples to use, by their numbers or as a boolean mask; by default, all.
    """

    def __init__(self, dataset: Any, batch_size: int = 64, rows: np.ndarray | Sequence[int] | None = None) -> None:
        if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")) or isinstance(dataset, str):
            raise InputError(f"Batches takes a data set, such as load_data gives, not a {type(dataset).__name__}")
        if batch_size < 1:
            raise InputError(f"batch_size must be at least 1, not {batch_size}")
        self.dataset, self.batch_size = dataset, batch_size
        self.rows = np.arange(len(dataset))
        try:
            if rows is not None:
                self.rows = self.rows[np.ravel(rows) if np.size(rows) else []]
        except IndexError as error:
            raise InputError(f"rows must pick from the data set's {len(dataset):,} examples ({error})") from None

    def __len__(self) -> int:
        return -(-len(self.rows) // self.batch_size)

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, len(self.rows), self.batch_size):
            rows = self.rows[start : start + self.batch_size]
            yield self.dataset.take(rows) if isinstance(self.dataset, Dataset) else self._collated(rows)

    def __repr__(self) -> str:
        return f"<Batches: {len(self.rows):,} examples, {self.batch_size} at a time>"

    def _collated(self, rows: np.ndarray) -> Any:
        items = [self.dataset[row] for row in rows.tolist()]
        try:
            return default_collate(items)
        except (RuntimeError, TypeError) as error:
            advice = "give a DataLoader with a collate_fn that pads or converts them"
            raise InputError(f"the examples cannot be stacked into a batch ({first_line(error)}); {advice}") from error


class TrainingBatches:
    """Training batches that depend only on the seed and the step, so a resumed or distributed run sees the same ones.

    Every batch is full. The few examples left over in an epoch are different ones each time.
    """

    def __init__(self, dataset: Dataset, rows: np.ndarray, batch_size: int, seed: int, device: torch.device) -> None:
        self.rows, self.batch_size, self.seed, self.device = rows, batch_size, seed, device
        self.steps_per_epoch = len(rows) // batch_size
        fits = dataset.stored.nbytes < free_memory(device) / 3
        self.images = torch.from_numpy(dataset.stored).to(device if fits else "cpu")
        self.labels = torch.from_numpy(dataset.positions).to(self.images.device)
        self.epoch = -1

    def at(self, step: int, share: slice = slice(None)) -> tuple[Tensor, Tensor, Tensor]:
        """Images, labels and augmentation draws. `share` is this process's part of the batch."""
        epoch, index = divmod(step, self.steps_per_epoch)
        if epoch != self.epoch:
            random = np.random.RandomState([self.seed, epoch])
            self.order = torch.from_numpy(random.permutation(self.rows)).to(self.images.device)
            self.draws = torch.from_numpy(random.rand(len(self.rows), DRAWS)).float().to(self.device)
            self.epoch = epoch
        span = slice(index * self.batch_size, (index + 1) * self.batch_size)
        rows = self.order[span][share]
        return sent(self.images[rows], self.device), sent(self.labels[rows], self.device), self.draws[span][share]
