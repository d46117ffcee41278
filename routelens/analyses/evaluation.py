"""Accuracy."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from routelens.analyses.analysis import Analysis, register_analysis
from routelens.analyses.runner import analyze
from routelens.analyses.words import counted
from routelens.capture.adapter import OUTPUTS
from routelens.capture.captured import CapturedBatch
from routelens.capture.opening import Model
from routelens.iterations import Counts


@register_analysis("evaluate")
class Accuracy(Analysis):
    """The share of examples that the model gets right. An example with several labels needs all of them right."""

    title = "Accuracy"
    file_name = "evaluation"
    needs = frozenset([OUTPUTS])
    keys = ("iterations",)
    headline = ("accuracy",)

    def __init__(self) -> None:
        self.examples = self.correct = 0

    def update(self, batch: CapturedBatch) -> None:
        self.examples += len(batch)
        self.correct += int(batch.correct.sum())

    def merge(self, other: Self) -> None:
        self.examples, self.correct = self.examples + other.examples, self.correct + other.correct

    @property
    def accuracy(self) -> float:
        return self.correct / self.examples

    def table(self) -> pd.DataFrame:
        row = (self.examples, self.accuracy, *wilson_interval(self.correct, self.examples))
        return pd.DataFrame([row], columns=["images", "accuracy", "accuracy_low", "accuracy_high"])

    def summary(self, table: pd.DataFrame) -> str:
        last = table.iloc[-1]
        when = f" with {counted(last.iterations, 'iteration')}" if len(table) > 1 else ""
        return (
            f"Accuracy is {last.accuracy:.1%} on {counted(last.images, 'example')}{when} "
            f"(95% interval {last.accuracy_low:.1%} to {last.accuracy_high:.1%})."
        )


def wilson_interval(correct: int, examples: int) -> tuple[float, float]:
    from scipy.stats import binomtest  # late: half a second that training does not need

    return tuple(binomtest(correct, examples).proportion_ci(method="wilson"))


class ClassScores(Analysis):
    """Every example's scores and answer, for measures that need them all at once."""

    needs = frozenset([OUTPUTS])

    def __init__(self) -> None:
        self.batches: list[tuple[np.ndarray, np.ndarray, Tensor]] = []

    def update(self, batch: CapturedBatch) -> None:
        self.batches.append((batch.examples, batch.predictions, batch.scores.cpu().double()))

    def table(self) -> pd.DataFrame:
        """A row for each example. The column of each class's score is named by the class's number."""
        examples, predictions, scores = (np.concatenate(each) for each in zip(*self.batches, strict=True))
        return pd.DataFrame(scores).assign(example=examples, prediction=predictions).sort_values("example")

    @staticmethod
    def matrix(table: pd.DataFrame) -> Tensor:
        """The scores in `table`, as a tensor [example, classes]."""
        return torch.tensor(table.drop(columns=["iterations", "example", "prediction"]).to_numpy())


def evaluate(
    model: Model, batches: Any = None, iters: Counts = None, *, by: str | None = None, **options: Any
) -> pd.DataFrame:
    """Measure the model's accuracy.

    The arguments are those of `analyze`. The batches need labels.

    Returns a DataFrame with a row for each iteration count: the number of examples (`images`), the `accuracy`, and the
    ends of Wilson's 95% interval for it (`accuracy_low`, `accuracy_high`).
    """
    return analyze(model, batches, "evaluate", iters, by=by, **options)["evaluate"].table
