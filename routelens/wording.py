"""What each analysis shows, in a sentence made from its table."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pandas as pd

if TYPE_CHECKING:
    from routelens.analyses.parse_tree import ParseTree


def polarization(table: pd.DataFrame) -> str:
    bins = table[table.layer == table.layer.iloc[-1]]
    last = bins.iloc[-1]
    if last.iterations == 1 and (bins["count"] > 0).sum() == 1:
        return "With one iteration the links stay all alike, so no routing took place."
    if last.iterations == 1:
        motion = "there is no earlier step to compare with"
    elif last.log_step < 1e-3:
        motion = "the links have stopped moving"
    elif last.step < 1e-3 and last.above_half == 0:
        motion = "the links hardly move"
    elif last.step < 1e-3:
        motion = "the links hardly move but their logits still grow, which is saturation and not settling"
    else:
        motion = f"the links still move by {last.step:.2g} a step"
    return (
        f"At iteration {last.iterations} of layer {last.layer}, {last.near_zero:.1%} of links are near 0, "
        f"{last.above_half:.1%} are at least 0.5 and {last.near_one:.1%} are near 1; {motion}."
    )


def entropy(table: pd.DataFrame) -> str:
    run = table[table.iterations == table.iterations.max()] if table.layer.duplicated().any() else table
    if run.iterations.max() == 1 and run.entropy.min() > 1 - 1e-6:
        return "With one iteration the links stay uniform, at entropy 1: no routing took place."
    over = f" on average over {len(run)} layers" if len(run) > 1 else ""
    fall, information = 1 - run.entropy.mean(), run.information.mean()
    source = (
        f"{min(information / fall, 1):.0%} of the fall from 1 comes from links that vary between images"
        if fall >= 0.01
        else "the links are all but uniform"
    )
    return (
        f"At iteration {run.iterations.max()} the entropy is {run.entropy.mean():.3f}{over} "
        f"(1 is uniform, 0 is one parent each), and {source}."
    )


def agreement(table: pd.DataFrame) -> str:
    last = table.iloc[-1]
    return (
        f"The plain sum of votes gets {last.both + last.initial_only:.1%} of images right and the links alone "
        f"{last.both + last.link_only:.1%}; routing changes the class of {last.changed:.1%}, "
        f"correcting {last.corrected:.1%} and spoiling {last.spoiled:.1%}."
    )


def accuracy(table: pd.DataFrame) -> str:
    last = table.iloc[-1]
    return (
        f"Accuracy is {last.accuracy:.1%} on {last.images:,.0f} images "
        f"(95% interval {last.accuracy_low:.1%} to {last.accuracy_high:.1%})."
    )


def interventions(table: pd.DataFrame) -> str:
    """Reads the rows of the whole model, which come first, and names the layer that matters most."""
    rows = table[table.layer == table.layer.iloc[0]].set_index("intervention")
    control, rows = rows.loc["identity"], rows.drop("identity")
    if rows.empty:
        return "Only the control could be run."
    kind = "uniform" if "uniform" in rows.index else rows.index[0]
    parts = [f"Without retraining, {kind} links {_effect(rows.loc[kind])}."]
    by_layer = table[(table.layer != table.layer.iloc[0]) & (table.intervention == kind)]
    if by_layer.score_change.max() > 0:
        most = by_layer.sort_values(["flipped", "score_change"]).iloc[-1]
        parts.append(
            f"Alone, layer {most.layer} flips the most: {most.flipped:.1%}."
            if most.flipped
            else f"No layer alone flips any, and layer {most.layer} moves the scores most."
        )
    if kind == "uniform" and rows.change.notna().all():
        parts.append(_reading(rows))
    if broken := table.intervention[table.not_finite > 0].unique().tolist():
        parts.append(f"Some scores are not finite under {', '.join(broken)} links, and count as wrong.")
    if control.flipped > 0:
        parts.append(f"Beware: {control.flipped:.1%} of predictions flip with no change to the links at all.")
    return " ".join(parts)


def _effect(row: pd.Series) -> str:
    if pd.isna(row.change):
        return f"flip {row.flipped:.1%} of predictions, and move the scores by {row.score_change:.2g}"
    return (
        f"change accuracy by {100 * row.change:+.1f} points (95% interval {100 * row.change_low:+.1f} to "
        f"{100 * row.change_high:+.1f}) and flip {row.flipped:.1%} of predictions"
    )


def _reading(rows: pd.DataFrame) -> str:
    hurts = (rows.change_high < 0).to_dict()
    if rows.change_low["uniform"] > 0:
        return "The model does better without its routing."
    if not hurts["uniform"]:
        return "These images do not show that accuracy needs routing."
    if hurts.get("matched") is False:
        return (
            f"Uniform links scaled to give the usual activations {_effect(rows.loc['matched'])}, "
            "so the loss may come from the scale of the sums and not from the choice of parents."
        )
    if hurts.get("frozen") is False:
        return f"Links frozen at their mean {_effect(rows.loc['frozen'])}, so fixed wiring may be all that it needs."
    if hurts.get("frozen"):
        return "Links frozen at their mean lose accuracy too, so the model relies on routing each image in its own way."
    return "The model relies on its links."


def measures(table: pd.DataFrame) -> str:
    run = table.drop_duplicates("layer", keep="last")
    parts = []
    if run.dead.notna().any():
        known = run[run.dead.notna()]
        worst = known.loc[known.dead_rate.idxmax()]
        where = f", with the largest share in layer {worst.layer}" if worst.dead and len(known) > 1 else ""
        parts.append(
            f"Of {known.capsules.sum():,} routed capsules, {known.active.sum():,.1f} are active on an average image "
            f"and {known.dead.sum():,.0f} are dead{where}."
        )
    if run.dyr.notna().any():
        over = f" on average over {run.dyr.count()} layers" if run.dyr.count() > 1 else ""
        parts.append(
            f"Routing dynamics are {run.dyr.mean():.3f}{over} (0 is one tree for all images, 1 a free choice in each)."
        )
    if run.steady.notna().any():
        least = run.loc[run.steady.idxmin()]
        parts.append(
            f"At the last step {least.steady:.1%} of the links of layer {least.layer} are steady"
            + (", and no layer has fewer." if run.steady.count() > 1 else ".")
        )
    return " ".join(parts) or "The layers give no activations and have one iteration, so only the T-score applies."


def parse_tree(tree: ParseTree) -> str:
    root, subject = tree.root, tree.title or "the image"
    if not root["children"]:
        return f"In {subject}, no child prefers one parent to the others, so there is no tree."
    if not root["chosen_by"]:
        return (
            f"In {subject}, no child chooses the capsule of class {tree.label}, which scores {tree.score:.3f}. "
            "The children that add most to it are drawn dashed."
        )
    links = [child["link"] for child in root["children"]]
    mean = sum(links) / len(links)
    doubt = " Most of their weight goes elsewhere, so the tree is one reading among many." if mean < 0.5 else ""
    return (
        f"In {subject}, {root['chosen_by']:,} of {root['inputs']:,} children choose the capsule of class "
        f"{tree.label}, which scores {tree.score:.3f}; the {len(links)} drawn have a mean link of {mean:.2f} "
        f"(uniform is {1 / root['outputs']:.2f}).{doubt}"
    )


def compositionality(table: pd.DataFrame) -> str:
    rows = table[table.measure == "score"].set_index("control")
    intact, in_place = rows.loc["intact"], rows.loc["in_place"]
    unseen = "" if intact.held_out == "yes" else " These faces are not known to be held out."
    fall, auroc = f"{intact.fall:.1%}", f"{in_place.auroc:.2f}"
    if pd.notna(intact.fall_low):  # the faces of one person give no interval
        fall += f" (95% interval {intact.fall_low:z.1%} to {intact.fall_high:.1%})"
        auroc += f" ({in_place.auroc_low:.2f} to {in_place.auroc_high:.2f})"
    return (
        f"Swapping the parts of {intact.faces:,} faces takes the softmax output for the face class from "
        f"{intact.control_mean:.3f} to {intact.swapped_mean:.3f}, a fall of {fall}. Against the same parts pasted "
        f"back in place, the AUROC is {auroc}, where 0.5 is no response.{unseen}"
    )


def faults(findings: pd.DataFrame) -> str:
    if findings.empty:
        return "The checks found no fault in the routing."
    named = ", ".join(dict.fromkeys(f"{row.kind} in {row.layer}" for row in findings.itertuples()))
    return f"The checks found: {named}. Read the other results with that in mind."
