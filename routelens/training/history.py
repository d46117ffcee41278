"""The measurements in one row of a run's history."""

import math
from collections import defaultdict

import numpy as np
import torch

from routelens.analyses.agreement import answers
from routelens.analyses.passes import passes
from routelens.data.batches import Batches
from routelens.errors import InputError
from routelens.metrics.activity import Moments, dead
from routelens.metrics.agreement import four_shares
from routelens.metrics.entropy import Entropy
from routelens.models import Network
from routelens.settings import Settings
from routelens.training.losses import task_loss


def measure(model: Network, batches: Batches, settings: Settings) -> dict[str, float]:
    """Loss, accuracy, and each layer's entropy and share of dead capsules, in one pass over `batches`."""
    entropies: dict[str, Entropy] = defaultdict(Entropy)
    activity: dict[str, Moments] = defaultdict(Moments)
    loss, correct, answered = 0.0, 0, []
    try:
        for each in passes(model, batches, links=bool(model.stage_names), vote_sums=settings.record_agreement):
            labels = each.required_labels("training")
            loss += len(labels) * float(task_loss(settings.loss, each.output, labels, model.scores_are_lengths))
            correct += int((each.output.argmax(-1) == labels).sum())
            for name, layer in each.trace.items():
                assert layer.activations is not None
                entropies[name].update(layer.links[-1])
                activity[name].update(layer.activations)
            if settings.record_agreement:
                answered.append(answers(each))
    except InputError:  # the data was checked before training, so this is a model whose links are NaN
        return {"loss": math.nan}

    row = {"loss": loss / len(batches.rows), "accuracy": correct / len(batches.rows)}
    by_layer = {f"entropy/{name}": meter.compute()["entropy"] for name, meter in entropies.items()}
    if by_layer:
        row |= {"entropy_sum": sum(by_layer.values()), **by_layer}
    row |= {f"dead/{name}": float(dead(moments).double().mean()) for name, moments in activity.items()}
    return row | (four_shares(*torch.cat(answered).T[:3]) if answered else {})


def has_collapsed(accuracy: float, labels: np.ndarray) -> bool:
    """Whether a run went less than a tenth of the way from guessing the commonest class to being always right."""
    guessing = np.bincount(labels).max() / len(labels)
    return bool(accuracy < guessing + 0.1 * (1 - guessing))
