"""A study's metrics for one trained model."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from torch import Tensor

from routelens.analyses.evaluation import ClassScores
from routelens.analyses.runner import analyze
from routelens.data.batches import Batches
from routelens.data.dataset import at_most
from routelens.data.sources import load_data
from routelens.models import Network, capsule_layers, rerouted
from routelens.studies.metrics import find_metric
from routelens.studies.runs import Measurement, digest
from routelens.training.setup import Rows

HISTOGRAM_COUNTS = (1, 2, 3, 5, 10)


def measure(model: Network, scored: Rows, measurement: Measurement, seed: int) -> dict[str, Any]:
    """Plain values: `metrics`, the number of images, and `polarization` rows if they were asked for."""
    test, batches = measurement.test, _batches(model, scored, measurement.test)
    metrics = {name: find_metric(name) for name in ["accuracy", *measurement.metrics]}
    analyses: dict[str, Any] = {each.analysis: each.analysis for each in metrics.values() if each.analysis}
    analyses |= {"scores": ClassScores} | ({"histograms": "polarization"} if measurement.polarization else {})
    with _routed_as_in(test, model):
        counts: dict[str, Any] = {
            name: HISTOGRAM_COUNTS if name == "histograms" else _count(test, model) for name in analyses
        }
        results = analyze(model, batches, analyses, counts, seed=seed, skip=True)
        values = {name: each.of(results[each.analysis]) for name, each in metrics.items() if each.analysis in results}
        if measurement.swapped:
            from routelens.studies.faces import face_metrics  # late: only face studies need an image decoder

            values |= face_metrics(model, measurement.swapped, test.get("limit"))

    answers = results["scores"].table
    scores = ClassScores.matrix(answers)
    confidence = _confidence(scores, model.scores_are_lengths, several=batches.dataset.labels.ndim == 2)
    values["overconfidence"] = 100 * float(confidence.mean()) - values["accuracy"]
    if "flipped" in metrics:
        plain = analyze(model, batches, {"scores": ClassScores}, seed=seed)["scores"].table
        values["flipped"] = 100 * float(np.mean(plain.prediction != answers.prediction))
    if "best_accuracy" in metrics:
        earlier = (row[_history_column(test)] for row in model.info["history"][:-1])
        values["best_accuracy"] = max([values["accuracy"], *(100 * each for each in earlier)])

    result: dict[str, Any] = {"test_images": len(batches.rows)}
    if "histograms" in results:
        result["polarization"] = results["histograms"].table.to_dict("list")
    result["metrics"] = {name: float(values[name]) for name in measurement.metrics if name in values}
    return result | {"history": model.info["history"]}


def accuracies_under(tests: list[dict[str, Any]], seed: int, model: Network, scored: Rows) -> dict[str, float]:
    """More columns for a row of the history, so that a test's best accuracy is of that test."""
    columns = {}
    for test in tests:
        with _routed_as_in(test, model):
            results = analyze(model, _batches(model, scored, test), "evaluate", _count(test, model), seed=seed)
        columns[_history_column(test)] = float(results["evaluate"].table.accuracy.item())
    return columns


def _confidence(scores: Tensor, are_lengths: bool, several: bool) -> Tensor:
    """The probability that the model gives to its whole answer. A capsule's length is read as a probability."""
    if not several:
        return (scores if are_lengths else scores.softmax(-1)).amax(-1)
    chances = scores if are_lengths else scores.sigmoid()
    return chances.maximum(1 - chances).prod(-1)


def _history_column(test: dict[str, Any]) -> str:
    return "accuracy" if test.keys() <= {"limit"} else f"accuracy/{digest(test)}"


def _batches(model: Network, scored: Rows, test: dict[str, Any]) -> Batches:
    settings = model.info["settings"]
    if "data" in test:
        dataset = load_data(test["data"])
        scored = Rows(dataset, np.arange(len(dataset)))
    rotate, shift = test.get("rotate", settings["test_rotate"]), test.get("shift", settings["test_shift"])
    return Batches(model.task.tested_on(scored.dataset, rotate, shift), rows=at_most(scored.rows, test.get("limit")))


def _routed_as_in(test: dict[str, Any], model: Network) -> AbstractContextManager[None]:
    """Route the model as `test` says. A model without routing, such as a CNN, is left as it is."""
    settable = ["router", "links", *["iters"] * bool(capsule_layers(model))] if model.is_routed else []
    return rerouted(model, **{name: test[name] for name in settable if name in test})


def _count(test: dict[str, Any], model: Network) -> int | None:
    """The iteration count to give `analyze`, which can also set it in a user's own routing code."""
    return test.get("iters") if model.is_routed else None
