"""Tables as the page shows them, and the comparison of several models."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

MOST_COLUMNS = 7  # beside those that name a row; more would not fit across a sheet of paper
HEADINGS = {
    "accuracy_low": "95% interval, from",
    "accuracy_high": "95% interval, to",
    "ari": "adjusted Rand index",
    "auroc": "AUROC",
    "brier": "Brier score",
    "change_low": "95% interval, from",
    "change_high": "95% interval, to",
    "d_score": "D-score",
    "dyr": "dynamics",
    "entropy_sum": "entropy of all layers",
    "images": "examples",
    "initial_only": "only before routing",
    "kl": "KL divergence",
    "link_only": "only the links",
    "log_step": "step in the logarithm",
    "loss_change_low": "95% interval, from",
    "loss_change_high": "95% interval, to",
    "near_one": "near 1",
    "near_zero": "near 0",
    "patches_auroc": "AUROC of random filters",
    "std": "standard deviation",
    "t_score": "T-score",
    "template_auroc": "AUROC of the mean face",
}
COMPARED = {
    "collapsed": "Training left it hardly better than guessing",
    "accuracy": "Accuracy",
    "accuracy_low": "Its 95% interval, from",
    "accuracy_high": "Its 95% interval, to",
    "faults": "Faults found",
    "entropy": "Entropy of the links (1: uniform; 0: certain)",
    "dyr": "How much the links vary between examples (0: not at all)",
    "dead_rate": "Share of capsules that never respond",
    "imbalance": "Load of the busiest expert, divided by an even share",
    "dropped": "Share of tokens that reach no expert",
    "uniform_change": "Change in accuracy with uniform links",
    "uniform_loss_change": "Change in loss with uniform links",
    "uniform_flipped": "Share of answers that uniform links change",
    "random_change": "Change in accuracy with random experts",
    "random_loss_change": "Change in loss with random experts",
    "random_flipped": "Share of answers that random experts change",
    "face_fall": "Relative fall of the face score when parts are swapped",
}


def heading(column: object) -> str:
    return HEADINGS.get(str(column), str(column).replace("_", " "))


def cell(value: object) -> str:
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return "–"
    if pd.api.types.is_bool(value):
        return "yes" if value else "no"
    return f"{value:z,.4f}" if isinstance(value, float) else str(value)


def blocks(table: pd.DataFrame, keys: list[str]) -> list[pd.DataFrame]:
    """A wide table as several of even width, each of which begins with the `keys`."""
    keys = [name for name in dict.fromkeys(keys) if name in table]
    others = [name for name in table if name not in keys]
    width = -(-len(others) // -(-len(others) // MOST_COLUMNS)) if others else 1
    return [table[[*keys, *others[start : start + width]]] for start in range(0, len(others) or 1, width)]


def comparison_row(tables: Mapping[str, pd.DataFrame]) -> dict[str, Any]:
    row: dict[str, Any] = {}
    if "evaluation" in tables:
        row |= tables["evaluation"].iloc[0][["accuracy", "accuracy_low", "accuracy_high"]].to_dict()
    if "findings" in tables:
        row["faults"] = len(tables["findings"])
    if "measures" in tables:
        layers = tables["measures"]
        row |= {"entropy": 1 - layers.t_score.mean(), "dyr": layers.dyr.mean(), "dead_rate": layers.dead_rate.mean()}
    if "experts" in tables:
        row |= tables["experts"].drop_duplicates("layer")[["imbalance", "dropped"]].mean().to_dict()
    if "interventions" in tables:
        for kind in ("uniform", "random") if "experts" in tables else ("uniform",):
            runs = tables["interventions"].query("intervention == @kind").filter(["change", "loss_change", "flipped"])
            row |= runs.head(1).mean().add_prefix(f"{kind}_").to_dict()
    if "compositionality" in tables:
        row["face_fall"] = tables["compositionality"].query("measure == 'score' and control == 'intact'").fall.iloc[0]
    return row


def turned(comparison: pd.DataFrame) -> pd.DataFrame:
    """A column for each model, and a row in plain words for each measure. The first column's name is blank."""
    table = comparison.astype({"faults": "Int64"} if "faults" in comparison else {}).astype(object).set_index("model").T
    return table.rename(index=COMPARED).reset_index(names="")
