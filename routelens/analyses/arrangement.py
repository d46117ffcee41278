"""Where in a network does the arrangement of parts begin to matter? A test on images that share every pixel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor, nn

from routelens.analyses.analysis import Analysis
from routelens.analyses.result import Result
from routelens.capture.features import LayerFeatures
from routelens.capture.live import LiveModel
from routelens.capture.opening import adapter_for
from routelens.data.transforms import fitted, unit_range
from routelens.devices import in_float64
from routelens.drawing import PAGE_WIDTH, AnyFigure, add_caption, canvas, figure_style, line_style, literal
from routelens.errors import InputError
from routelens.parts.baselines import BASELINES
from routelens.parts.held_out import held_out_faces
from routelens.parts.statistics import share_with_interval
from routelens.parts.stimuli import Stimuli, read_objects
from routelens.parts.tiles import PLACEMENTS

Layer = tuple[str, str]  # the model's name, and the layer's
Features = Callable[[Tensor], Mapping[Layer, Tensor]]  # from uint8 images to each layer's [batch, features]
TIE = 1e-6  # two scores that differ by less than this share of their terms differ by rounding alone
MOST_NAMED = 30  # layers whose names fit under a figure


class Arrangement(Analysis):
    """The share of matched pairs in which a layer scores the right arrangement above the wrong one."""

    name = file_name = "arrangement"
    keys = ("model", "layer", "placement")
    headline = ("paired_accuracy",)
    one_count = True

    def __init__(self, table: pd.DataFrame) -> None:
        """It brings its own images, so it is made from the table of `arrangement`, and is not registered."""
        self._table = table

    def table(self) -> pd.DataFrame:
        return self._table

    def overview(self, table: pd.DataFrame) -> pd.DataFrame:
        cells = table.assign(cell=[_in_words(row, "[{:.2f}, {:.2f}]") for row in table.itertuples()])
        rows = cells.assign(best=np.where(table.best & ~table.model.isin(BASELINES), "*", ""))
        wide = rows.pivot_table("cell", ["model", "layer", "best"], "placement", aggfunc="first", sort=False)
        return wide.rename_axis(columns=None).reset_index()[["model", "layer", *PLACEMENTS, "best"]]

    def summary(self, table: pd.DataFrame) -> str:
        moved = table[table.placement == "moved"]
        blind = moved[moved.model.isin(BASELINES)]
        bar = max(0.5, blind.high.max())
        lines = [
            "On moved tiles the baselines, which know no parts, score "
            + " and ".join(f"{row.paired_accuracy:.2f} ({row.model})" for row in blind.itertuples())
            + ", where 0.5 is chance."
        ]
        for model, rows in moved[~moved.model.isin(BASELINES)].groupby("model", sort=False):
            best = next(rows[rows.best].itertuples())
            verdict = "is not clearly above chance and both baselines, so it is no evidence of seeing arrangement"
            if best.low > bar:
                # A lone layer among many may clear the bar by luck, so the stretch must reach the best one.
                up_to_best = rows.loc[: best.Index]
                start = up_to_best.layer[(up_to_best.low > bar)[::-1].cummin()[::-1]].iloc[0]
                verdict = f"is clearly above both baselines, as is every layer from {start} up to it"
                verdict = verdict.partition(",")[0] if start == best.layer else verdict
            score = _in_words(best, "(95% interval {:.2f} to {:.2f})")
            lines += [f"{model}: its best layer, {best.layer}, scores {score}. That {verdict}."]
        lines += ["A model's best layer is chosen on images that were set aside, and not on those that are scored."]
        caution = "The tiles are unlike any training image, so a low score need not mean that arrangement is ignored."
        return "\n".join([*lines, caution])

    def figure_size(self, table: pd.DataFrame) -> tuple[float, float]:
        return PAGE_WIDTH, 3.4

    def plot(self, table: pd.DataFrame, figure: AnyFigure) -> None:
        plot_arrangement(table, figure=figure)


def arrangement(
    model: nn.Module | Mapping[str, nn.Module], swapped: str | Path, other: str | Path, **options: Any
) -> pd.DataFrame:
    """Find the layers of a vision model that tell parts in their places from the same parts rearranged.

    - `model`: one model, or a dict of models by name. It gets RGB floats from 0 to 1, `[batch, 3, 128, 128]`.
    - `swapped`: a folder that `swap-faces` or `swap-parts` made.
    - `other`: a folder of images of other things.
    - `options`: `layers`, `parts`, `limit`, `batch_size`, `seed`, `data` and `all_faces`, as on the command line.

    Returns a table with a row for each model, layer and placement of the tiles. The two baselines are among the models.
    """
    return arrangement_result(model, swapped, other, **options)[0].table


def arrangement_result(
    model: nn.Module | Mapping[str, nn.Module],
    swapped: str | Path,
    other: str | Path,
    *,
    layers: Sequence[str] = (),
    parts: Sequence[str] = (),
    limit: int | None = None,
    batch_size: int = 16,
    seed: int = 0,
    data: str | Path | None = None,
    all_faces: bool = False,
) -> tuple[Result, Stimuli]:
    """All models are scored on the same objects: those that none of them is known to have trained on."""
    given = model if isinstance(model, Mapping) else {"": model}
    models = {name or live.name: live for name, each in given.items() for live in [adapter_for(each, seed).live()]}
    if taken := models.keys() & BASELINES.keys():
        raise InputError(f"{taken.pop()} is the name of a baseline; give the model another")
    objects, trained_on = read_objects(Path(swapped)), False
    digests = set(objects.sha256)
    for live in models.values():
        objects, _, held_out = held_out_faces(objects, live.info, live.classes.names, data, all_faces)
        trained_on |= held_out == "no"
    stimuli = Stimuli(Path(swapped), objects, Path(other), parts, limit, batch_size, seed)
    stimuli.refuse_among_others(digests)

    readers = {name: _layer_reader(live, layers) for name, live in models.items()}

    def features(images: Tensor) -> dict[Layer, Tensor]:
        found = {(name, layer): values for name, read in readers.items() for layer, values in read(images).items()}
        return found | {(name, name): baseline(images) for name, baseline in BASELINES.items()}

    result = Result.of(Arrangement(_scored(features, stimuli)), ", ".join(models), str(swapped))
    result.caption = stimuli.description + ", training images among them" * trained_on
    return result, stimuli


def _layer_reader(model: LiveModel, layers: Sequence[str]) -> Callable[[Tensor], Mapping[str, Tensor]]:
    features, task = LayerFeatures(model, layers), model.task
    if task is None:
        return features
    if task.channels not in (1, 3):
        raise InputError(f"{model.name} takes images of {task.channels} channels, and photos have three")

    def at_its_size(images: Tensor) -> Mapping[str, Tensor]:
        pixels = fitted(unit_range(images), task.size, "resize")
        return features(pixels if task.channels == 3 else pixels.mean(1, keepdim=True))

    return at_its_size


def _scored(features: Features, stimuli: Stimuli) -> pd.DataFrame:
    intact, others = _mean(features, stimuli.intact()), _mean(features, stimuli.others())
    directions = {layer: intact[layer] - others[layer] for layer in intact}
    best = _best_layers(_wins(features, directions, stimuli.pairs(stimuli.aside, ["moved"])))
    people = stimuli.scored.identity.to_numpy()
    rows = [
        (*layer, placement, *share_with_interval(wins[index :: len(PLACEMENTS)], people), layer in best)
        for layer, wins in _wins(features, directions, stimuli.pairs(stimuli.scored, PLACEMENTS)).items()
        for index, placement in enumerate(PLACEMENTS)
    ]
    table = pd.DataFrame(rows, columns=[*Arrangement.keys, "paired_accuracy", "low", "high", "best"])
    return table.assign(images=len(people), people=len(set(people)))


def _best_layers(wins: Mapping[Layer, np.ndarray]) -> set[Layer]:
    """One for each model. Of several that tie it is the middle one, since the first has often only just got there."""
    by_model = pd.Series(wins).map(np.mean).groupby(level=0)
    return {tied[len(tied) // 2] for _, shares in by_model for tied in [shares.index[shares == shares.max()]]}


def _mean(features: Features, batches: Iterable[Tensor]) -> dict[Layer, Tensor]:
    sums: dict[Layer, Any] = defaultdict(float)
    count = 0
    for images in batches:
        count += len(images)
        for layer, values in features(images).items():
            sums[layer] += in_float64(values).sum(0)
    return {layer: total / count for layer, total in sums.items()}


def _wins(features: Features, directions: Mapping[Layer, Tensor], batches: Iterable[Tensor]) -> dict[Layer, np.ndarray]:
    """For each pair, 1 if the right image lies further along the direction, 0 if the wrong one does, or else ½."""
    wins: dict[Layer, list[float]] = defaultdict(list)
    for images in batches:
        for layer, values in features(images).items():
            right, wrong = in_float64(values).unflatten(0, (-1, 2)).unbind(1)
            lead, rounding = (right - wrong) @ directions[layer], TIE * (right.abs() @ directions[layer].abs())
            wins[layer] += ((1 + lead.sign() * (lead.abs() > rounding)) / 2).tolist()
    return {layer: np.array(each) for layer, each in wins.items()}


def _in_words(row: Any, interval: str) -> str:
    return f"{row.paired_accuracy:.2f} {interval.format(row.low, row.high)}"


@figure_style()
def plot_arrangement(table: pd.DataFrame, caption: str = "", *, figure: AnyFigure | None = None) -> AnyFigure:
    """Paired accuracy from the first layer to the last, with 95% intervals. Tables of several runs may be stacked."""
    figure = canvas(figure, PAGE_WIDTH, 3.4)
    table = table.drop_duplicates(list(Arrangement.keys))
    for axes, placement in zip(figure.subplots(1, 2, sharey=True), PLACEMENTS, strict=True):
        placed = table[table.placement == placement]
        models = list(placed[~placed.model.isin(BASELINES)].groupby("model", sort=False))
        for index, (model, rows) in enumerate(models):
            depth, style = np.arange(1, len(rows) + 1) / len(rows), line_style(index)
            axes.fill_between(depth, rows.low, rows.high, color=style["color"], alpha=0.15, linewidth=0)
            axes.plot(depth, rows.paired_accuracy, label=literal(model), markersize=2.5, **style)
            best = rows.best.to_numpy(bool)
            axes.plot(depth[best], rows.paired_accuracy[best], "o", color=style["color"], ms=8, markerfacecolor="none")
        for dashes, row in zip(("--", ":"), placed[placed.model.isin(BASELINES)].itertuples(), strict=False):
            axes.axhline(row.paired_accuracy, color="0.25", linestyle=dashes, linewidth=1, label=row.model)
            axes.axhspan(row.low, row.high, color="0.5", alpha=0.1, linewidth=0)
        axes.set(title=f"{placement} tiles", ylim=(-0.02, 1.05), xlabel="depth, as a share of the model's layers")
        if len(models) == 1 and len(rows) <= MOST_NAMED:
            axes.set_xticks(depth, [literal(".".join(name.split(".")[-3:])) for name in rows.layer], rotation=90)
            axes.set_xlabel("layer")
        if placement == PLACEMENTS[0]:
            axes.set_ylabel("pairs in which the right\narrangement scores higher")
            axes.plot([], [], "o", color="0.25", ms=8, markerfacecolor="none", label="best layer on set-aside images")
            figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    add_caption(figure, caption)
    return figure
