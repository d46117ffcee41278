"""P2's Figure 1: does routing decide anything that the plain sum of votes had not?"""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import pandas as pd
import torch
from torch import nn

from routelens.analyses.evaluation import check_labels
from routelens.analyses.passes import Counts, Pass, Tally, passes
from routelens.errors import InputError
from routelens.metrics.agreement import four_shares, initial_class, link_class, winner

ANSWERS = ["label", "initial", "link", "routed"]


def agreement(model: nn.Module, batches: Iterable[Any] | None = None, iters: Counts = None) -> pd.DataFrame:
    """P2's four shares for each iteration count, and the share of images whose class routing changes."""
    return summarise_answers(agreement_by_image(model, batches, iters))


def agreement_by_image(model: nn.Module, batches: Iterable[Any] | None = None, iters: Counts = None) -> pd.DataFrame:
    """Each image's label, and its class by the vote sum, by the links, and by the routed capsules (-1: a tie)."""
    return Answers().over(passes(model, batches, iters, vote_sums=True)).table()


class Answers(Tally):
    def __init__(self) -> None:
        self.runs: dict[int, list[list[int]]] = {}

    def update(self, each: Pass) -> None:
        rows = answers(each).tolist()
        self.runs.setdefault(each.iterations or [*each.trace.values()][-1].iterations, []).extend(rows)

    def table(self) -> pd.DataFrame:
        tables = [pd.DataFrame(rows, columns=ANSWERS).assign(iterations=count) for count, rows in self.runs.items()]
        return pd.concat(tables).rename_axis("image").reset_index()[["iterations", "image", *ANSWERS]]


def answers(each: Pass) -> torch.Tensor:
    """[batch, ANSWERS], from the last routed layer."""
    labels = each.required_labels("agreement")
    name, layer = [*each.trace.items()][-1]
    if layer.vote_sums is None:
        raise InputError(f"agreement needs a vote from each input for each class, and layer {name} showed none")
    # Where the outputs are not squashed, their lengths mean nothing, and the model's own answer stands in.
    routed = each.scores if layer.activations is None else layer.activations
    outputs = layer.links[-1].shape[-1]
    known = routed
    with suppress(InputError):
        known = each.scores
    if known.shape[-1] != outputs:
        raise InputError(
            f"agreement needs a class layer, but the last routed layer, {name}, has {outputs} outputs "
            f"for {known.shape[-1]} classes"
        )
    check_labels(labels, outputs)
    classes = [initial_class(layer.vote_sums), link_class(layer.links[-1]), winner(routed)]
    return torch.stack([labels, *classes], 1)


def summarise_answers(by_image: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "iterations": count,
            "images": len(run),
            **four_shares(*(torch.tensor(run[name].to_numpy()) for name in ("label", "initial", "link"))),
            "changed": (run.routed != run.initial).mean(),
            "corrected": ((run.routed == run.label) & (run.initial != run.label)).mean(),
            "spoiled": ((run.routed != run.label) & (run.initial == run.label)).mean(),
        }
        for count, run in by_image.groupby("iterations")
    )
