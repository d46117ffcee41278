"""Batches for evaluation and for training."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from routelens.data.dataset import Dataset
from routelens.data.transforms import DRAWS, Augmentation, Moves


class Batches:
    """(images, labels) of `rows` in order, to be iterated as often as needed.

    With `moved`, each image is moved in a way that only `seed` and its row decide.
    """

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int = 64,
        rows: np.ndarray | None = None,
        moved: Moves | None = None,
        seed: int = 0,
    ) -> None:
        self.dataset, self.batch_size, self.seed = dataset, batch_size, seed
        self.rows = np.arange(len(dataset)) if rows is None else rows
        self.moved = moved if moved and moved[0] != Augmentation() else None

    def __len__(self) -> int:
        return -(-len(self.rows) // self.batch_size)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        draws = torch.from_numpy(np.random.RandomState(self.seed).rand(len(self.dataset), DRAWS)).float()
        for start in range(0, len(self.rows), self.batch_size):
            rows = self.rows[start : start + self.batch_size]
            # NumPy gives a lone channel a stride that torch takes for channels-last, which breaks a model's `.view`.
            images = torch.from_numpy(self.dataset.images[rows].ravel()).view(len(rows), *self.dataset.images.shape[1:])
            if self.moved:
                augmentation, size, fit = self.moved
                images = augmentation(images, draws[rows], size, fit)
            yield images, torch.from_numpy(self.dataset.labels[rows])


class TrainingBatches:
    """The batch of any step, from the seed and the step alone: a resumed or spread run sees the same images.

    Every batch is full. The few images left over in an epoch are different ones each time.
    """

    def __init__(self, dataset: Dataset, rows: np.ndarray, batch_size: int, seed: int, device: torch.device) -> None:
        self.rows, self.batch_size, self.seed, self.device = rows, batch_size, seed, device
        self.steps_per_epoch = len(rows) // batch_size
        fits = device.type == "cuda" and dataset.images.nbytes < torch.cuda.mem_get_info(device)[0] / 3
        self.images = torch.from_numpy(dataset.images).to(device if fits else "cpu")
        self.labels = torch.from_numpy(dataset.labels).to(self.images.device)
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
        return self._on_device(self.images[rows]), self._on_device(self.labels[rows]), self.draws[span][share]

    def _on_device(self, tensor: Tensor) -> Tensor:
        if tensor.device == self.device:
            return tensor
        return tensor.pin_memory().to(self.device, non_blocking=True)
