"""Venkataraman et al.'s test: does a model's face score fall when the parts of a face change places?"""

from __future__ import annotations

import textwrap
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from torch import Tensor, nn

from routelens.analyses.analysis import Analysis
from routelens.analyses.evaluation import ClassScores
from routelens.analyses.runner import analyze
from routelens.capture.opening import adapter_for
from routelens.data.dataset import at_most
from routelens.data.images import decode_all
from routelens.devices import in_float64
from routelens.drawing import (
    PAGE_WIDTH,
    AnyFigure,
    add_caption,
    canvas,
    figure_style,
    line_style,
    literal,
)
from routelens.errors import InputError
from routelens.parts.baselines import BASELINES, blind_scores
from routelens.parts.held_out import held_out_faces
from routelens.parts.layout import CONTROLS, FOLDERS, counterpart
from routelens.parts.manifest import read_swapped
from routelens.parts.pairing import PARTS, parse_pairs
from routelens.parts.provenance import face_label
from routelens.parts.statistics import compare

CONTROL_LABELS = {"intact": "intact", "in_place": "in place", "donor": "donor", "blanked": "blanked"}
LEAST_OF_CHANCE = 0.2  # share of an even score that the named class must get on intact faces
FOR_EMBEDDINGS = "`routelens arrangement` tests a model that has no face class"


class SwappedFaces(Analysis):
    """How far the face score falls when parts are swapped, against controls.

    A model that responds to the arrangement of parts scores a face lower once they change places. The controls have
    the same parts pasted back in place, another person's parts, or blanks.
    """

    name = file_name = "compositionality"
    title = "Swapped faces"
    keys = ("measure", "control")
    columns = {
        "faces": "",
        "control_mean": "mean on the controls",
        "swapped_mean": "mean on the swapped faces",
        "fall": "their difference, as a share of the first",
        "auroc": "chance that a control outscores a swapped face",
        "template_auroc": "the same for correlation with the mean face",
        "patches_auroc": "the same for random 3×3 filters",
    }
    headline = ("fall", "auroc")
    one_count = True

    def __init__(self, scored: pd.DataFrame, seed: int = 0) -> None:
        """It brings its own images, so it is made from the table of `score_faces`, and is not registered."""
        self.scored, self.seed = scored, seed

    def table(self) -> pd.DataFrame:
        return summarise(self.scored, self.seed)

    def summary(self, table: pd.DataFrame) -> str:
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
            f"back in place, the AUROC is {auroc}, where 0.5 is no response. {against_baselines(table)}{unseen}"
        )

    def figure_size(self, table: pd.DataFrame) -> tuple[float, float]:
        return PAGE_WIDTH, 3.0

    def plot(self, table: pd.DataFrame, figure: AnyFigure) -> None:
        plot_compositionality(table, figure=figure)


def compositionality(model: nn.Module, swapped: str | Path, *, seed: int = 0, **options: Any) -> pd.DataFrame:
    """Measure how far a model's face score falls when the parts of a face are swapped.

    - `model`: a checkpoint's model, or your own. Yours gets RGB floats from 0 to 1, and returns `[batch, classes]`.
    - `swapped`: a folder that `swap-faces` or `swap-parts` made.
    - `seed`: the seed of the resampling that gives the intervals.
    - `face_class`: the name or number of the face class, if the checkpoint does not tell.
    - `size`: the side to which the images are resized for a model of your own.
    - `data`: the folder that the model trained on, whose faces are left out. A checkpoint knows them by itself.
    - `all_faces`: score the training faces too.
    - `limit`, `batch_size`: the most faces to score, and how many at a time.

    Returns a table with a row for each measure and control. The AUROCs of the two baselines are among its columns.
    """
    return summarise(score_faces(model, swapped, **options), seed)


def score_faces(
    model: nn.Module,
    swapped: str | Path,
    *,
    face_class: str | int | None = None,
    data: str | Path | None = None,
    all_faces: bool = False,
    limit: int | None = None,
    batch_size: int = 64,
    size: int | None = None,
) -> pd.DataFrame:
    """One row for each face and kind of image, without the faces that the model trained on."""
    live, folder = adapter_for(model).live(), Path(swapped)
    faces = read_swapped(folder)
    if not (folder / FOLDERS["intact"]).is_dir():
        raise InputError(f"{folder} has no controls to compare with; run swap-faces without --no-controls")
    faces, found_in, held_out = held_out_faces(faces, live.info, live.classes.names, data, all_faces)
    faces = faces.iloc[at_most(np.arange(len(faces)), limit)]
    shape = live.task.image_shape[1:] if live.task else (size, size) if size else None

    kinds = {kind: faces[faces.donor != ""] if kind == "donor" else faces for kind in (*CONTROLS, "swapped")}
    kinds = {kind: rows for kind, rows in kinds.items() if not rows.empty}
    tables, entropy_sum = {}, np.nan
    for kind, rows in kinds.items():
        images = decode_all([folder / counterpart(output, kind) for output in rows.output], shape, "Reading faces")
        wanted = {"scores": ClassScores, **({"entropy": "entropy"} if kind == "intact" else {})}
        results = analyze(live, torch.from_numpy(images).split(batch_size), wanted, skip=True)
        if "scores" in results.left_out:
            raise InputError(f"{results.left_out['scores']}. {FOR_EMBEDDINGS}")
        scores = ClassScores.matrix(results["scores"].table)
        if scores.shape[1] < 2 or not scores.isfinite().all():
            raise InputError("the model must return finite scores of shape [batch, classes], for 2 or more classes")
        classes = live.classes.names or tuple(map(str, range(scores.shape[1])))
        unnamed = not live.classes.names and kind == "intact"
        if unnamed and len(classes) > 2 and face_class is None and not found_in:
            raise InputError(f"give --face-class, the number of one of its {len(classes)} outputs. {FOR_EMBEDDINGS}")
        label = face_label(classes, face_class, found_in)
        if unnamed:
            _refuse_embedding(scores, label)
        if face_class is not None and kind == "intact":
            _refuse_wrong_class(scores, label, classes)
        measures = _measures(scores, label, live.scores_are_lengths)
        tables[kind] = rows[["output", "identity", "pairs"]].assign(kind=kind, **measures)
        if "entropy" in results:
            entropy_sum = results["entropy"].table.entropy_sum.iloc[0]
    blind = blind_scores(folder, faces, kinds)
    scored = pd.concat([table.assign(**blind[kind]) for kind, table in tables.items()], ignore_index=True)
    return scored.assign(face_class=classes[label], held_out=held_out, entropy=entropy_sum)


def _refuse_embedding(scores: Tensor, label: int) -> None:
    """Any matrix could be class scores, but those of a face class put it first for most intact faces."""
    first = float(in_float64(scores.argmax(1) == label).mean())
    of_unit_length = bool(((scores.norm(dim=1) - 1).abs() < 1e-3).all() and (scores < 0).any())
    if scores.shape[1] > 2 and (first <= 0.5 or of_unit_length):
        why = "they have length 1" if of_unit_length else f"number {label} is the largest for {first:.0%} of the faces"
        raise InputError(
            f"the model's {scores.shape[1]} outputs look like an embedding, and not like scores with a face class: "
            f"{why}. {FOR_EMBEDDINGS}"
        )


def _refuse_wrong_class(scores: Tensor, label: int, classes: tuple[str, ...]) -> None:
    means = scores.softmax(1).mean(0)
    if means[label] * len(classes) < LEAST_OF_CHANCE:
        raise InputError(
            f"--face-class {classes[label]} is not the class of the intact images: its mean score on them is "
            f"{float(means[label]):.3f}, and that of class {classes[int(means.argmax())]} is {float(means.max()):.3f}"
        )


def _measures(scores: Tensor, label: int, are_lengths: bool) -> dict[str, Any]:
    others = torch.cat([scores[:, :label], scores[:, label + 1 :]], dim=1)
    log_odds = scores[:, label] - others.logsumexp(dim=1)
    return {
        "score": log_odds.sigmoid().numpy(),  # the softmax output, which is Venkataraman et al.'s face activation
        "log_odds": log_odds.numpy(),
        "length": scores[:, label].numpy() if are_lengths else np.nan,
    }


def summarise(scored: pd.DataFrame, seed: int = 0) -> pd.DataFrame:
    """From the table of `score_faces`."""
    by_kind = dict(list(scored.set_index("output").groupby("kind")))
    rows, blind = [], {kind: _blind_aurocs(by_kind, kind, seed) for kind in CONTROLS if kind in by_kind}
    for measure, key in {"score": "log_odds", "length": "length"}.items():
        for kind in CONTROLS:
            if kind not in by_kind or by_kind[kind][measure].isna().all():
                continue
            control = by_kind[kind]
            swapped = by_kind["swapped"].loc[control.index]
            values, keys = ((control[name].to_numpy(), swapped[name].to_numpy()) for name in (measure, key))
            counts = {"faces": len(control), "people": control.identity.nunique()}
            statistics = compare(*values, control.identity.to_numpy(), seed, ranked_by=keys)
            rows.append({"measure": measure, "control": kind, **counts, **statistics, **blind[kind]})
    return pd.DataFrame(rows).assign(**scored.iloc[0][["entropy", "face_class", "held_out"]])


def _blind_aurocs(by_kind: dict[str, pd.DataFrame], kind: str, seed: int) -> dict[str, float]:
    control, people, aurocs = by_kind[kind], by_kind[kind].identity.to_numpy(), dict[str, float]()
    ones = np.ones(len(control))  # only the ranks count: a baseline's scores have no fall
    for name in control.columns.intersection(list(BASELINES)):
        scores = control[name].to_numpy(), by_kind["swapped"][name][control.index].to_numpy()
        found = {} if np.isnan(scores).any() else compare(ones, ones, people, seed, ranked_by=scores)
        aurocs |= {f"{name}_auroc{end}": found.get(f"auroc{end}", np.nan) for end in ("", "_low", "_high")}
    return aurocs


def against_baselines(table: pd.DataFrame) -> str:
    """What one model's AUROC against the parts pasted back in place is worth, beside scorers that know no parts."""
    row = table[(table.measure == "score") & (table.control == "in_place")].iloc[0]
    if pd.isna(row.get("template_auroc")):
        return "The baselines need the faces of two people or more."
    blind = f"Knowing no parts, a template reaches {row.template_auroc:.2f} and local patches {row.patches_auroc:.2f}."
    if max(row.template_auroc_high, row.patches_auroc_high) >= 1:
        return f"{blind} No model can beat that, so these images give no evidence; try `routelens arrangement`."
    if row.auroc_low > max(0.5, row.template_auroc_high, row.patches_auroc_high):
        return f"{blind} The model is clearly above both; `routelens arrangement` rules out other cues too."
    return f"{blind} The model is not clearly above both, so this is no evidence that it sees how parts are arranged."


def summarise_by_pair(scored: pd.DataFrame, seed: int = 0) -> pd.DataFrame:
    """`summarise` for the faces in which each pair of parts was interchanged, whatever else was."""
    pairs_of_face = scored.pairs.map(lambda text: set(map(frozenset, parse_pairs(text))))
    tables = {}
    named = {part for pairs in pairs_of_face for pair in pairs for part in pair}
    for pair in combinations([*PARTS, *sorted(named - set(PARTS))], 2):
        chosen = [frozenset(pair) in pairs for pairs in pairs_of_face]
        if any(chosen):
            tables[":".join(pair)] = summarise(scored[chosen].drop(columns=list(BASELINES)), seed)
    return pd.concat(tables, names=["pair"]).reset_index("pair").reset_index(drop=True)


@figure_style()
def plot_compositionality(table: pd.DataFrame, caption: str = "", *, figure: AnyFigure | None = None) -> AnyFigure:
    """One point for each model, with its 95% interval. Models of one `group` look alike."""
    table = pd.DataFrame({"model": "model", "collapsed": False} | dict(table[table.measure == "score"]))
    groups = list(table.groupby("group" if "group" in table else "model", sort=False))
    figure = canvas(figure, PAGE_WIDTH, 2.9 + 0.07 * len(groups))
    if any_routed := table.entropy.notna().any():
        routed, unrouted, controls = figure.subplots(1, 3, width_ratios=(4, 1, 5))
        unrouted.sharey(routed)
    else:
        unrouted, controls = figure.subplots(1, 2, width_ratios=(2, 5))
        routed = unrouted
    control_place = table.control.map({name: place for place, name in enumerate(CONTROL_LABELS)})
    places = control_place + _spread(table.model, 0.85)
    intact = table[table.control == "intact"]
    cnn_places = _spread(intact.model[intact.entropy.isna()], 1.2)

    for index, (name, rows) in enumerate(groups):
        collapsed = int(rows.drop_duplicates("model").collapsed.sum())
        label = textwrap.fill(str(name) + (f" ({collapsed} collapsed: hollow)" if collapsed else ""), 60)
        style = line_style(index) | {"linestyle": "none"}
        controls.plot([], [], label=literal(label), **style)
        for row_index, row in rows.iterrows():
            look = style | ({"markerfacecolor": "white"} if row.collapsed else {})
            _point(controls, places[row_index], row, "auroc", 1, look)
            if row.control == "intact":
                has_entropy = pd.notna(row.entropy)
                axes, x = (routed, row.entropy) if has_entropy else (unrouted, cnn_places[row_index])
                _point(axes, x, row, "fall", 100, look)

    for name, dashes in zip(BASELINES, ("--", ":"), strict=True):
        if f"{name}_auroc" in table:  # tables of version 0.1 have no baselines
            levels = table[f"{name}_auroc"].groupby(control_place).mean()
            ends = levels.index - 0.45, levels.index + 0.45
            controls.hlines(levels, *ends, color="0.25", linestyle=dashes, linewidth=1, label=f"{name} (no parts)")
    for axes, level in ((routed, 0), (unrouted, 0), (controls, 0.5)):
        axes.axhline(level, color="0.7", linewidth=0.6, zorder=0)
    top = max(1.0, intact.entropy.fillna(0).max())
    routed.set(xlabel="routing entropy, summed over layers", xlim=(-0.05 * top, 1.05 * top))
    routed.set_ylabel("fall in the class's score,\nintact to swapped (%)")
    unrouted.set(xticks=[], xlim=(-1, 1), xlabel="no routing", visible=not cnn_places.empty)
    unrouted.tick_params(labelleft=not any_routed)
    controls.set_xticks(range(len(CONTROL_LABELS)), list(CONTROL_LABELS.values()))
    controls.set(xlabel="control", ylabel="AUROC, control against swapped", xlim=(-0.5, 3.5))
    controls.set_ylim(top=1.02)
    for place in (1, 3):
        controls.axvspan(place - 0.5, place + 0.5, color="0.95", linewidth=0, zorder=-1)
    figure.legend(loc="outside lower center", ncols=2)
    add_caption(figure, caption)
    return figure


def _spread(models: pd.Series, width: float) -> pd.Series:
    """Offsets that set models side by side."""
    codes, names = pd.factorize(models)
    return pd.Series(width * ((codes + 0.5) / np.maximum(len(names), 1) - 0.5), index=models.index)


def _point(axes: Axes, x: float, row: pd.Series, column: str, scale: float, look: dict[str, Any]) -> None:
    axes.vlines(x, scale * row[f"{column}_low"], scale * row[f"{column}_high"], color=look["color"], linewidth=0.8)
    axes.plot(x, scale * row[column], **look)
