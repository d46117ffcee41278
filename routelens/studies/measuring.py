"""A study's metrics for one trained model."""

from typing import Any

import torch
from torch import Tensor

from routelens.analyses.agreement import agreement
from routelens.analyses.entropy import entropy
from routelens.analyses.passes import passes
from routelens.analyses.polarization import polarization
from routelens.data.batches import Batches
from routelens.data.dataset import at_most
from routelens.errors import InputError
from routelens.metrics.agreement import SHARES
from routelens.models import Network, rerouted
from routelens.studies.runs import Measurement
from routelens.training.setup import Rows

HISTOGRAM_COUNTS = (1, 2, 3, 5, 10)


def measure(model: Network, scored: Rows, measurement: Measurement, seed: int) -> dict[str, Any]:
    """Plain values: `metrics`, the number of images, and `polarization` rows if they were asked for."""
    test, wanted, settings = measurement.test, set(measurement.metrics), model.info["settings"]
    moves = model.task.moves(test.get("rotate", settings["test_rotate"]), test.get("shift", settings["test_shift"]))
    rows = at_most(scored.rows, test.get("limit"))
    batches = Batches(scored.dataset, rows=rows, moved=moves)
    changes = {"router": test.get("router"), "links": test.get("links"), "iterations": test.get("iters")}

    torch.manual_seed(seed)
    result: dict[str, Any] = {"test_images": len(rows)}
    values: dict[str, float] = {}
    with rerouted(model, **{name: value for name, value in changes.items() if value is not None}):
        scores = _scores(model, batches)
        if model.stage_names:
            values |= _of_links(model, batches, wanted)
            if measurement.polarization:
                result["polarization"] = polarization(model, batches, HISTOGRAM_COUNTS).to_dict("list")
        if measurement.swapped:
            from routelens.studies.faces import face_metrics  # late: only face studies need an image decoder

            values |= face_metrics(model, measurement.swapped, test.get("limit"))
    values |= _of_scores(scores, torch.from_numpy(scored.dataset.labels[rows]), model.scores_are_lengths)
    # The history's last row is of all images, and the earlier ones only of those that the test is limited to.
    values["best_accuracy"] = max([values["accuracy"], *(100 * row["accuracy"] for row in model.info["history"][:-1])])
    if "flipped" in wanted:
        values["flipped"] = 100 * (scores.argmax(-1) != _scores(model, batches).argmax(-1)).double().mean().item()
    metrics = {name: float(values[name]) for name in measurement.metrics if name in values}
    return result | {"metrics": metrics, "history": model.info["history"] if settings["record_agreement"] else []}


def _scores(model: Network, batches: Batches) -> Tensor:
    scores = torch.cat([each.scores for each in passes(model, batches, links=False)]).cpu().double()
    if scores.isnan().any():
        raise InputError("the model's scores are NaN under this test")
    return scores


def _of_scores(scores: Tensor, labels: Tensor, are_lengths: bool) -> dict[str, float]:
    """A capsule's length is read as the probability of its class."""
    accuracy = (scores.argmax(-1) == labels).double().mean().item()
    confidence = (scores if are_lengths else scores.softmax(-1)).amax(-1).mean().item()
    return {"accuracy": 100 * accuracy, "overconfidence": 100 * (confidence - accuracy)}


def _of_links(model: Network, batches: Batches, wanted: set[str]) -> dict[str, float]:
    values: dict[str, float] = {}
    if wanted & {"entropy", "information"}:
        values |= entropy(model, batches)[["entropy", "information"]].sum().to_dict()
    if wanted & {"near_zero", "near_one"}:
        by_layer = polarization(model, batches).drop_duplicates("layer")
        values |= (100 * by_layer[["near_zero", "near_one"]].mean()).to_dict()
    if wanted & set(SHARES):
        values |= (100 * agreement(model, batches)[list(SHARES)].iloc[0]).to_dict()
    return values
