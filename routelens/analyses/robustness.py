"""Gu and Tresp's question: does routing help a model to withstand changes of its input?"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from matplotlib.ticker import MaxNLocator, PercentFormatter
from torch import Tensor

from routelens.analyses.analysis import Analysis, register_analysis
from routelens.analyses.evaluation import wilson_interval
from routelens.analyses.figures import draw_saved
from routelens.analyses.links.reference import uniform_links
from routelens.analyses.robust.attacks import attacked
from routelens.analyses.robust.changes import CHANGES, directions
from routelens.analyses.robust.following import PROBES, InputFollower, Pairs
from routelens.analyses.runner import analyze
from routelens.analyses.sums import Sums
from routelens.capture.adapter import OUTPUTS, Adapter
from routelens.capture.captured import CapturedBatch
from routelens.capture.opening import Model
from routelens.capture.trace import NO_PARENT, LayerTrace
from routelens.data.batch import MASK, Batch
from routelens.data.transforms import unit_range
from routelens.drawing import COLUMN_WIDTH, PAGE_WIDTH, AnyFigure, colour, line_style
from routelens.errors import InputError, NotApplicable, unknown
from routelens.iterations import Counts

ROUTED, UNIFORM = "routed", "uniform"
Case = tuple[str, float, str]  # the change, its strength and the links


@register_analysis("robustness")
class Robustness(Analysis):
    """Does routing help the model withstand changes of its input?

    Accuracy is measured as each change grows stronger, once with the model's own links (coupling coefficients) and once
    with uniform links. Stability is the share of a layer's inputs that keep their parent.
    """

    title = "Robustness"
    needs = frozenset([OUTPUTS])
    keys = ("change", "strength", "links")
    columns = {"accuracy": "", "stability": "share of inputs that keep their parent, averaged over layers"}
    headline = ("accuracy", "stability")
    one_count = True
    in_report = False

    def __init__(
        self, changes: Sequence[str] | str = (), strengths: Sequence[float] = (), steps: int = 10, seed: int = 0
    ) -> None:
        """The options are described under `robustness`."""
        self.changes = list(dict.fromkeys([changes] if isinstance(changes, str) else changes))
        self.strengths = [strengths] if isinstance(strengths, Real) else list(strengths)
        for name in set(self.changes) - CHANGES.keys():
            raise unknown("change", name, CHANGES)
        if not all(isinstance(each, Real) and 0 <= float(each) < math.inf for each in self.strengths):
            raise InputError(f"strengths must be numbers from 0 up, not {strengths!r}")
        if self.strengths and len({CHANGES[name].unit for name in self.changes}) != 1:
            raise InputError("each change has a unit of its own, so name the change that the strengths are for")
        if not isinstance(steps, int) or steps < 1:
            raise InputError(f"PGD needs at least one step, not {steps!r}")
        self.steps, self.seed, self.sums = steps, seed, dict[Case, Sums]()

    def start(self, model: Adapter, iterations: int | None) -> None:
        self.follower = InputFollower(model.live().module)

    def update(self, batch: CapturedBatch) -> None:
        inputs = _inputs_of(batch.data)
        batch.required_labels()
        possible = [name for name, change in CHANGES.items() if inputs.ndim == 4 or not change.needs_images]
        for name in set(self.changes) - set(possible):
            raise NotApplicable(
                f"{name} needs images [batch, channels, rows, columns]; choose from: {', '.join(possible)}"
            )
        for links in [ROUTED, UNIFORM] if batch.trace else [ROUTED]:
            run = partial(_run, batch, links)
            plain = batch if links == ROUTED else run(inputs)
            for name in self.changes or possible:
                self._add((name, 0.0, links), plain.correct, plain, plain)
                for strength, changed, right in self._changed(name, run, inputs, batch.examples):
                    after = run(changed)
                    pairs = self._pairs(batch, strength) if (name, links) == ("shift", ROUTED) else None
                    self._add((name, strength, links), after.correct if right is None else right, plain, after, pairs)

    def _changed(
        self, name: str, run: Callable[[Tensor], CapturedBatch], inputs: Tensor, examples: np.ndarray
    ) -> Iterator[tuple[float, Tensor, Any]]:
        """Each strength with the changed inputs. An attack also says which examples have withstood it."""
        change = CHANGES[name]
        strengths = sorted({float(each) for each in self.strengths or change.strengths} - {0})
        if change.apply:
            yield from ((each, change.apply(inputs, each, self._draws(examples)), None) for each in strengths)
        else:
            attacks = attacked(run, inputs, strengths, self.steps if name == "pgd" else 1)
            yield from ((each, *attack) for each, attack in zip(strengths, attacks, strict=True))

    def _draws(self, examples: np.ndarray) -> list[np.random.Generator]:
        """A generator for each example, whose draws are the same at every strength and in any batch."""
        return [np.random.default_rng([self.seed, example]) for example in examples]

    def _pairs(self, batch: CapturedBatch, pixels: float) -> list[dict[str, Pairs]]:
        """For each example, where the shift takes each layer's inputs."""
        probes = replace(batch, data=batch.data.take(torch.zeros(PROBES, dtype=torch.long)))
        follow = partial(self.follower.pairs, partial(_run, probes, ROUTED), _inputs_of(batch.data))
        return [follow(*each) for each in (round(pixels) * directions(self._draws(batch.examples))).tolist()]

    def _add(
        self,
        case: Case,
        right: Any,
        before: CapturedBatch,
        after: CapturedBatch,
        pairs: list[dict[str, Pairs]] | None = None,
    ) -> None:
        sums = self.sums.setdefault(case, Sums())
        sums.add(examples=len(before), right=right.sum())
        for name in before.trace.keys() & after.trace.keys() if case[2] == ROUTED else ():
            kept = _kept_parents(before.trace[name], after.trace[name], [each.get(name) for each in pairs or ()])
            sums.add(**{f"layer {name}": kept})

    def merge(self, other: Self) -> None:
        for case, sums in other.sums.items():
            self.sums.setdefault(case, Sums()).add(**sums)

    def table(self) -> pd.DataFrame:
        rows = []
        for case in sorted(self.sums, key=lambda case: ([*CHANGES].index(case[0]), *case[1:])):
            right, examples = int(self.sums[case]["right"]), int(self.sums[case]["examples"])
            stability = pd.Series(_stability(self.sums[case]), dtype=float).mean()
            rows.append((*case, right / examples, stability, *wilson_interval(right, examples), examples))
        return pd.DataFrame(rows, columns=[*self.keys, *self.columns, "accuracy_low", "accuracy_high", "images"])

    def details(self) -> dict[str, pd.DataFrame]:
        rows = [(*case[:2], *each) for case, sums in self.sums.items() for each in _stability(sums).items()]
        return {"robustness_layers": pd.DataFrame(rows, columns=["change", "strength", "layer", "stability"])}

    def summary(self, table: pd.DataFrame) -> str:
        means = table[table.strength > 0].pivot_table("accuracy", "change", "links")
        if means.empty:
            return ""
        hardest = means[ROUTED].idxmin()
        text = (
            f"Accuracy is {table.accuracy.iloc[0]:.1%} on unchanged inputs. The hardest change is {hardest}, where "
            "accuracy is "
            f"{means[ROUTED][hardest]:.1%} on average over its strengths."
        )
        if UNIFORM not in means:
            return text
        gains = 100 * (means[ROUTED] - means[UNIFORM]).sort_values()
        ends = " to ".join(f"{gains[name]:+z.1f} points under {name}" for name in dict.fromkeys(gains.index[[0, -1]]))
        unchanged = 100 * (table.accuracy.iloc[0] - table.accuracy.iloc[1])
        return (
            f"{text} Compared with uniform links, routing changes accuracy by {unchanged:+z.1f} percentage points on "
            f"unchanged inputs, and by {ends}."
        )

    def figure_size(self, table: pd.DataFrame) -> tuple[float, float]:
        changes = table.change.nunique()
        return PAGE_WIDTH if changes > 1 else COLUMN_WIDTH, 0.7 + 1.6 * math.ceil(changes / 3)

    def plot(self, table: pd.DataFrame, figure: AnyFigure) -> None:
        changes = table.groupby("change", sort=False)
        grid = figure.subplots(math.ceil(len(changes) / 3), min(len(changes), 3), sharey=True, squeeze=False)
        for axes, (name, rows) in zip(grid.flat, changes, strict=False):
            for index, (links, line) in enumerate(rows.groupby("links", sort=False)):
                axes.plot(line.strength, line.accuracy, label=f"accuracy, {links} links", **line_style(index))
                axes.fill_between(
                    line.strength, line.accuracy_low, line.accuracy_high, color=colour(index), alpha=0.15, lw=0
                )
            if len(line := rows.dropna(subset="stability")):
                axes.plot(line.strength, line.stability, "--", color="0.4", label="inputs that keep their parent")
            axes.set(xlabel=f"{name}: {CHANGES[name].unit}", ylim=(-0.03, 1.03))
            axes.xaxis.set_major_locator(MaxNLocator(4))
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        for axes in grid.flat[len(changes) :]:
            axes.remove()
        figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=2 + (len(changes) > 1))


def _is_continuous(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 1 and (value.is_floating_point() or value.dtype == torch.uint8)


def _inputs_of(batch: Batch) -> Tensor:
    found = [x for key, x in {"": batch.tensor, **batch.fields}.items() if key != MASK and _is_continuous(x)]
    if len(found) != 1:
        raise NotApplicable(f"robustness needs one input of images or other real numbers, but a batch has {len(found)}")
    return unit_range(found[0]).detach()


def _run(batch: CapturedBatch, links: str, inputs: Tensor) -> CapturedBatch:
    data = batch.data.with_inputs(lambda each: inputs if _is_continuous(each) and each.ndim == inputs.ndim else each)
    edit = partial(uniform_links, 1.0) if links == UNIFORM else None
    return batch.model.live().run(data, batch.iterations, edit=edit, gradients=inputs.requires_grad)


def _kept_parents(before: LayerTrace, after: LayerTrace, pairs: list[Pairs | None]) -> Tensor:
    """Count the inputs that kept their parent, and the inputs that had one."""
    old, new = before.chosen_parents.flatten(1), after.chosen_parents.flatten(1)
    if pairs:
        places = [each or (slice(None), slice(None)) for each in pairs]
        old, new = (
            torch.cat([row[at[side]] for row, at in zip(x, places, strict=True)]) for side, x in enumerate([old, new])
        )
    return torch.stack([((old == new) & (old != NO_PARENT)).sum(), (old != NO_PARENT).sum()])


def _stability(sums: Sums) -> dict[str, float]:
    return {key[6:]: float(each[0] / each[1]) for key, each in sorted(sums.items()) if key.startswith("layer ")}


def robustness(
    model: Model, batches: Any = None, iters: Counts = None, *, by: str | None = None, **options: Any
) -> pd.DataFrame:
    """Measure accuracy under growing changes of the input, with the model's own links and with uniform ones.

    - `model`, `batches`, `iters`, `by`: as for `analyze`. The batches need labels.
    - `changes=`: any of `"rotation"`, `"shift"`, `"scale"`, `"shear"`, `"affine"`, `"noise"`, `"occlusion"`, `"fgsm"`
      and `"pgd"`; by default, all that apply.
    - `strengths=`: the strengths to try, in the unit of the change; by default, four for each change.
    - `steps=10`: the steps of the PGD attack.

    Returns a DataFrame with a row for each `change`, `strength` and kind of `links`. It gives the `accuracy` with its
    95% interval, and the `stability`: the share of a layer's inputs that keep their parent, averaged over layers.
    """
    return analyze(model, batches, "robustness", iters, by=by, **options)["robustness"].table


def plot_robustness(table: pd.DataFrame, caption: str = "", *, figure: AnyFigure | None = None) -> AnyFigure:
    """Draw a table from `robustness`: accuracy against the strength of each change.

    - `table`: the table, or several joined with `pd.concat`, which get a panel each.
    - `caption`: a line of text to put on the figure.
    - `figure`: a matplotlib figure or subfigure to draw on, in place of a new one.

    Returns the figure.
    """
    return draw_saved(Robustness(), table, caption, figure)
