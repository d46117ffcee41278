"""Paik et al.'s overconfidence, measured on the links, since a capsule's length also grows with their size."""

from typing import Self

import pandas as pd

from routelens.analyses.analysis import Analysis, register_analysis
from routelens.capture.adapter import LINKS, OUTPUTS
from routelens.capture.captured import CapturedBatch
from routelens.errors import NotApplicable
from routelens.routing.parent_scores import confidence, parent_accuracy


@register_analysis("link-overconfidence")
class LinkOverconfidence(Analysis):
    """Are the links to the classes more confident than they are right?

    Overconfidence is a child's strongest link (coupling coefficient), minus how often that link goes to the true class.
    Each child's links are first scaled to sum to 1, so uniform links of any size give 0.
    """

    needs = frozenset([LINKS, OUTPUTS])
    keys = ("iterations",)
    headline = ("overconfidence",)
    in_report = False

    def __init__(self) -> None:
        self.strongest = self.right = self.children = 0.0

    def update(self, batch: CapturedBatch) -> None:
        links, labels = [*batch.trace.values()][-1].links[-1], batch.labels
        if labels is None or labels.ndim != 1 or links.shape[-1] != batch.scores.shape[-1]:
            raise NotApplicable(
                "link-overconfidence needs one label for each example, and a last layer that routes to the classes"
            )
        links = links.flatten(1, -2).cpu().double()
        self.strongest += float(confidence(links).sum())
        self.right += float(parent_accuracy(links, labels.cpu()[:, None]).sum())
        self.children += links.shape[:2].numel()

    def merge(self, other: Self) -> None:
        self.strongest, self.right = self.strongest + other.strongest, self.right + other.right
        self.children += other.children

    def table(self) -> pd.DataFrame:
        strongest, right = self.strongest / self.children, self.right / self.children
        return pd.DataFrame([{"confidence": strongest, "to_true_class": right, "overconfidence": strongest - right}])

    def summary(self, table: pd.DataFrame) -> str:
        last = table.iloc[-1]
        return (
            f"A child's strongest link is {last.confidence:.1%} on average, and goes to the true class for "
            f"{last.to_true_class:.1%} of the children."
        )
