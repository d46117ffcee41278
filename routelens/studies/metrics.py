"""What a study can measure: a few named metrics, and any column of any analysis."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from routelens.errors import unknown

if TYPE_CHECKING:
    from routelens.analyses.result import Result


@dataclass(frozen=True)
class Metric:
    label: str
    analysis: str = ""  # blank where `measuring` works it out from several
    column: str = ""  # blank for the analysis's first headline column
    over_layers: str = "mean"

    def of(self, result: Result) -> float:
        if "/" in self.column:
            if self.column not in (numbers := result.numbers()):
                raise unknown(f"number of {self.analysis}", self.column, numbers)
            return numbers[self.column] * self.scale
        table = result.analysis.overview(result.table)
        column = self.column or next(iter(result.numbers()), "").partition("/")[0]
        if column not in table.select_dtypes("number"):
            raise unknown(f"column of {self.analysis}", column, table.select_dtypes("number"))
        return float(table[column].agg(self.over_layers)) * self.scale

    @property
    def scale(self) -> int:
        return 100 if self.label.endswith("(%)") else 1


METRICS = {
    "accuracy": Metric("accuracy (%)", "evaluate", "accuracy"),
    "best_accuracy": Metric("best accuracy (%)"),
    "flipped": Metric("predictions flipped (%)"),
    "overconfidence": Metric("confidence minus accuracy (%)"),
    "link_overconfidence": Metric("overconfidence of links (%)", "link-overconfidence", "overconfidence"),
    "entropy": Metric("entropy, summed over layers", "entropy", "entropy", "sum"),
    "information": Metric("information, summed over layers", "entropy", "information", "sum"),
    "near_zero": Metric("links near 0 (%)", "polarization", "near_zero"),
    "near_one": Metric("links near 1 (%)", "polarization", "near_one"),
    "both": Metric("both right (%)", "agreement", "both"),
    "initial_only": Metric("only initial (%)", "agreement", "initial_only"),
    "link_only": Metric("only links (%)", "agreement", "link_only"),
    "neither": Metric("neither right (%)", "agreement", "neither"),
    "parent_accuracy": Metric("parents right (%)", "recovery", "parent_accuracy"),
    "link_confidence": Metric("strongest link (%)", "recovery", "confidence"),
    "brier": Metric("Brier score of the links", "recovery", "brier"),
    "intact": Metric("face score, intact"),
    "swapped": Metric("face score, swapped"),
    "fall": Metric("fall on swapped faces (%)"),
    "fall_in_place": Metric("fall with the parts pasted back in place (%)"),
    "auroc": Metric("AUROC, intact over swapped"),
    "template": Metric("AUROC of a template"),
    "patches": Metric("AUROC of local patches"),
    "intact_length": Metric("face capsule's length, intact"),
}
FACE_METRICS = {"intact", "swapped", "fall", "fall_in_place", "auroc", "template", "patches", "intact_length"}


def find_metric(name: str) -> Metric:
    """A named metric, an analysis, ANALYSIS.COLUMN, or ANALYSIS.COLUMN/ROW for some of its rows."""
    if name in METRICS:
        return METRICS[name]
    from routelens.analyses.analysis import analysis_names  # late: it imports torch

    analysis, _, column = name.partition(".")
    if analysis not in analysis_names():
        raise unknown("metric", name, {*METRICS, *analysis_names()})
    measure, *row = column.split("/")
    label = f"{measure}, {' '.join(row)}{' (%)' * (measure == 'accuracy')}" if row else name
    return Metric(label, analysis, column)
