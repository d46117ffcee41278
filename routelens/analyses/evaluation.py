"""Accuracy."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import pandas as pd
from torch import Tensor, nn

from routelens.analyses.passes import Counts, Pass, Tally, passes
from routelens.capture.wrappers import require_module
from routelens.errors import InputError
from routelens.models import capsule_layers


def evaluate(model: nn.Module, batches: Iterable[Any] | None = None, iters: Counts = None) -> pd.DataFrame:
    """Accuracy with Wilson's 95% interval, one row for each iteration count."""
    require_module(model)
    own_count = max((layer.routing.iterations for layer in capsule_layers(model).values()), default=None)
    return Accuracy(own_count).over(passes(model, batches, iters, links=False)).table()


class Accuracy(Tally):
    def __init__(self, own_count: int | None = None) -> None:
        self.own_count = own_count  # for passes that neither set a count nor show one
        self.images: Counter[int | None] = Counter()
        self.correct: Counter[int | None] = Counter()

    def update(self, each: Pass) -> None:
        labels, scores = each.required_labels("evaluate"), each.scores
        count = each.iterations or max((layer.iterations for layer in each.trace.values()), default=self.own_count)
        if len(scores) != len(labels):
            raise InputError(f"the model gave scores of shape {list(scores.shape)} for {len(labels)} images")
        check_labels(labels, scores.shape[-1])
        if scores.isnan().any():
            raise InputError("the model's scores are NaN: look for NaN in the images and weights")
        self.images[count] += len(labels)
        self.correct[count] += int((scores.argmax(-1) == labels).sum())

    def table(self) -> pd.DataFrame:
        from scipy.stats import binomtest  # late: half a second that training does not need

        rows = []
        for count, total in self.images.items():
            interval = binomtest(self.correct[count], total).proportion_ci(method="wilson")
            rows.append((count, total, self.correct[count] / total, interval.low, interval.high))
        return pd.DataFrame(rows, columns=["iterations", "images", "accuracy", "accuracy_low", "accuracy_high"])


def check_labels(labels: Tensor, classes: int) -> None:
    if (outside := labels[(labels < 0) | (labels >= classes)]).numel():
        raise InputError(f"the data has the label {int(outside[0])}, but the model has only classes 0..{classes - 1}")
