"""Accuracy."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from routelens.analyses.analysis import Analysis, register_analysis
from routelens.analyses.runner import analyze
from routelens.capture.adapter import OUTPUTS
from routelens.capture.captured import CapturedBatch
from routelens.capture.opening import Model
from routelens.iterations import Counts


@register_analysis("evaluate")
class Accuracy(Analysis):
    """The share of examples that the model gets wholly right."""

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
        return (
            f"Accuracy is {last.accuracy:.1%} on {last.images:,.0f} images "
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
        """A column for each class's score, named by its number."""
        examples, predictions, scores = (np.concatenate(each) for each in zip(*self.batches, strict=True))
        return pd.DataFrame(scores).assign(example=examples, prediction=predictions).sort_values("example")

    @staticmethod
    def matrix(table: pd.DataFrame) -> Tensor:
        """The scores [example, classes] in its table."""
        return torch.tensor(table.drop(columns=["iterations", "example", "prediction"]).to_numpy())


def evaluate(
    model: Model, batches: Any = None, iters: Counts = None, *, by: str | None = None, **options: Any
) -> pd.DataFrame:
    """Accuracy with Wilson's 95% interval, one row for each iteration count.

    The arguments are those of `analyze`.
    """
    return analyze(model, batches, "evaluate", iters, by=by, **options)["evaluate"].table
