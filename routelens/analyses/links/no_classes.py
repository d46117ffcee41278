"""What an intervention does to a model with no classes: to its loss, its predictions of tokens, or its output."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.nn import functional

from routelens.capture.outputs import ModelOutput
from routelens.devices import in_float64
from routelens.errors import InputError
from routelens.intervals import student_half_width

# A summary reports the first of these that the table has.
OUTCOMES = {
    "loss_change": "change in loss (nats per token)",
    "kl": "KL divergence (nats per token)",
    "output_change": "relative change in the output",
}


def changes(before: ModelOutput, after: ModelOutput) -> pd.DataFrame:
    """Compare two outputs of a batch, with a row for each example. Measures of tokens are summed over the example."""
    return pd.DataFrame(_changes(before, after))


def _changes(before: ModelOutput, after: ModelOutput) -> Iterator[dict[str, float]]:
    # An example at a time, since a batch's logits may take gigabytes.
    for row in range(len(before.values)):
        real = slice(None) if before.real is None else before.real[row]
        old, new = (each.values[row][real].float() for each in (before, after))
        found: dict[str, Any] = {"squared_change": (new - old).square().sum(), "squared_size": old.square().sum()}
        if before.are_logits:
            old, new = old.log_softmax(-1), new.log_softmax(-1)
            found |= {"tokens": len(old), "tokens_flipped": (old.argmax(-1) != new.argmax(-1)).sum()}
            found["kl_sum"] = functional.kl_div(new, old, reduction="sum", log_target=True)
        if before.targets is not None:
            targets = before.targets[row][real]
            if (targets >= old.shape[-1]).any():
                raise InputError(f"the labels have the token {targets.max()}, but the model has only {old.shape[-1]}")
            places = torch.nonzero(targets >= 0)[:, 0]
            losses = [-in_float64(each[places, targets[places]]).sum() for each in (old, new)]
            found |= {"targets": len(places), "loss_before_sum": losses[0], "loss_sum": losses[1]}
        yield {name: float(value) for name, value in found.items()}


@np.errstate(all="ignore")  # without targets, or with one example, some of these are not defined
def totals(examples: pd.DataFrame) -> dict[str, float]:
    """One row of the table, from the `changes` of all examples under one intervention."""
    sums, count = examples.select_dtypes("number").sum(skipna=False), len(examples)
    row: dict[str, Any] = {"examples": count}
    if "targets" in sums:
        differences = examples.loss_sum - examples.loss_before_sum
        change = differences.sum(skipna=False) / sums.targets
        # The tokens of an example are not independent, so the interval is that of a ratio of sums over examples.
        error = np.float64((differences - change * examples.targets).std()) * np.sqrt(count) / sums.targets
        half_width = student_half_width(error, count)
        row |= {"loss_before": sums.loss_before_sum / sums.targets, "loss": sums.loss_sum / sums.targets}
        row |= {"loss_change": change, "loss_change_low": change - half_width, "loss_change_high": change + half_width}
    if "tokens" in sums:
        row |= {"tokens": int(sums.tokens), "kl": np.maximum(sums.kl_sum, 0) / sums.tokens}
        row["flipped"] = sums.tokens_flipped / sums.tokens
    row["output_change"] = np.sqrt(sums.squared_change / sums.squared_size)
    return row | {"not_finite": 1 - np.isfinite(examples.squared_change).mean()}


def outcome_of(table: pd.DataFrame) -> str | None:
    """The column that measures the harm to a model without classes. A classifier has none."""
    return next((name for name in OUTCOMES if name in table and table[name].notna().any()), None)


def harmed(rows: pd.DataFrame, outcome: str) -> pd.DataFrame:
    """The rows that show a harm, with the largest last. A change in loss needs its whole interval above 0."""
    return rows[rows.get(f"{outcome}_low", rows[outcome]) > 0].sort_values(outcome)


def in_words(rows: pd.DataFrame, outcome: str, meanings: dict[str, str]) -> str:
    """Summarise `rows`, which are indexed by intervention and belong to one layer or to the whole model."""
    opening, number = {
        "loss_change": (f"the loss of {rows.iloc[0].get('loss_before', 0):.3f} nats per token changes by", "{:+z.3f}"),
        "kl": ("the KL divergence from the model's own predictions, in nats per token, is", "{:.3f}"),
        "output_change": ("the output changes by", "{:.1%}"),
    }[outcome]
    values = rows[outcome].sort_values(ascending=False).items()
    effects = (f"{number.format(value)} with {meanings.get(kind, f'{kind} links')}" for kind, value in values)
    unclear = outcome == "loss_change" and not ((rows.loss_change_low > 0) | (rows.loss_change_high < 0)).any()
    doubt = " Every 95% interval includes 0, so these changes could be chance." * unclear
    return f"Without retraining, {opening} {', '.join(effects)}.{doubt}"
