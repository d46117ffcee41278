"""The measurements in one row of a run's history."""

import logging
import math
from typing import Any

import numpy as np
import pandas as pd

from routelens.analyses.agreement import SHARES
from routelens.analyses.analysis import Analysis, find_analysis, users_analyses
from routelens.analyses.runner import analyze
from routelens.capture.adapter import OUTPUTS
from routelens.capture.captured import CapturedBatch
from routelens.data.batches import Batches
from routelens.errors import InputError, NotFinite
from routelens.models import Network
from routelens.settings import Settings
from routelens.training.losses import task_loss
from routelens.training.probes import DeadCapsules

log = logging.getLogger("routelens")


class Progress(Analysis):
    """The task loss and the accuracy."""

    needs = frozenset([OUTPUTS])

    def __init__(self, loss: str, scores_are_lengths: bool) -> None:
        self.loss_name, self.scores_are_lengths = loss, scores_are_lengths
        self.examples, self.loss, self.correct = 0, 0.0, 0

    def update(self, batch: CapturedBatch) -> None:
        self.examples += len(batch)
        self.correct += int(batch.correct.sum())
        loss = task_loss(self.loss_name, batch.scores, batch.required_labels(), self.scores_are_lengths)
        self.loss += len(batch) * float(loss)

    def table(self) -> pd.DataFrame:
        return pd.DataFrame([{"loss": self.loss / self.examples, "accuracy": self.correct / self.examples}])


class HistoryRows:
    """Measures a row of the history in one pass over the test examples, with every analysis that a user registered."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.further = {f"{name}.": find_analysis(name) for name in (*settings.record, *users_analyses())}

    def measure(self, model: Network, batches: Batches) -> dict[str, float]:
        try:
            return self._row(model, batches)
        except NotFinite:
            return {"loss": math.nan}
        except InputError as error:
            if not self.further:
                raise
            log.warning("Training goes on without recording %s: %s", " ".join(self.further).replace(".", ""), error)
            self.further = {}
            return self.measure(model, batches)

    def _row(self, model: Network, batches: Batches) -> dict[str, float]:
        own = ["entropy"] * model.is_routed + ["agreement"] * self.settings.record_agreement
        progress = Progress(self.settings.loss, model.scores_are_lengths)
        analyses: dict[str, Any] = {"progress": progress, **{name: name for name in own}, **self.further}
        results = analyze(model, batches, analyses | {"dead": DeadCapsules})
        row = results["progress"].table[["loss", "accuracy"]].iloc[0].to_dict()
        if "entropy" in results:
            row["entropy_sum"] = float(results["entropy"].table.entropy_sum.iloc[0])
            row |= results["entropy"].numbers()
        row |= results["dead"].numbers()
        if "agreement" in results:
            row |= results["agreement"].table[list(SHARES)].iloc[0].to_dict()
        return row | {name + key: value for name in self.further for key, value in results[name].numbers().items()}


def guessing_accuracy(labels: np.ndarray) -> float:
    """The accuracy of always answering with the commonest class, or the commonest set of classes."""
    return float(np.unique(labels, axis=0, return_counts=True)[1].max() / len(labels))


def has_collapsed(accuracy: float, labels: np.ndarray) -> bool:
    """Whether the accuracy is less than a tenth of the way from guessing the commonest class to 100%."""
    guessing = guessing_accuracy(labels)
    return bool(accuracy < guessing + 0.1 * (1 - guessing))
