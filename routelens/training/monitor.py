"""Looking at a model now and then while it trains, in anyone's loop."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from routelens.analyses.analysis import users_analyses
from routelens.analyses.gradients import Gradients
from routelens.analyses.result import Result
from routelens.analyses.runner import analyze, instances_of
from routelens.capture.adapter import LINKS
from routelens.capture.live import LiveModel
from routelens.capture.state import own_randomness
from routelens.capture.wrappers import require_module
from routelens.data.batch import first_batches
from routelens.drawing import AnyFigure
from routelens.errors import InputError, NotApplicable, NotFinite, first_line
from routelens.iterations import counts_asked
from routelens.models.wrapping import undistributed
from routelens.training.figure import plot_training, save_training
from routelens.training.probes import ChosenParents, DeadCapsules, saturation
from routelens.user_code import blaming

logger = logging.getLogger("routelens")
USUAL = {"evaluate": "evaluate", "entropy": "entropy", "dead": DeadCapsules, "gradients": Gradients(first=32)}
EXAMPLES = 128


class Monitor:
    """Watches routing while a model trains in your own loop, without changing the training.

    Call `step` at every training step. At steps 0, `every`, 2 × `every` and so on, it runs analyses on a fixed set of
    examples and adds a row to `table`.

    - `model`: the model that is being trained.
    - `batches`: the examples to measure on, as for `analyze`.
    - `every`: the number of steps between rows.
    - `log`: a function, such as `wandb.log`, that is given each row as a dict like `{"step": 100, "entropy/classes":
      0.93}`.
    - `analyses`: the names of the analyses. By default, they are accuracy, entropy, dead capsules, gradients and any
      that you have registered.
    - `examples`: how many examples of `batches` to keep, or None for all.
    - `seed`, `by`, `options`: as for `analyze`.
    """

    def __init__(
        self,
        model: nn.Module,
        batches: Any,
        every: int = 100,
        log: Callable[[dict[str, float]], Any] | None = None,
        analyses: Iterable[str] | str | None = None,
        *,
        examples: int | None = EXAMPLES,
        seed: int = 0,
        by: str | None = None,
        **options: Any,
    ) -> None:
        for name, value in {"every": every, "examples": 1 if examples is None else examples}.items():
            if not isinstance(value, int) or value < 1:
                raise InputError(f"{name} must be a whole number from 1 up, not {value!r}")
        if log is not None and not callable(log):
            raise InputError(f"log must be a function that takes a dict, such as wandb.log, not a {type(log).__name__}")
        asked = [analyses] if isinstance(analyses, str) else list(analyses or ())
        names, self.model = asked or [*USUAL, *users_analyses()], undistributed(require_module(model))
        self.every, self.log, self.seed, self.by = every, log, seed, by
        self.iters = counts_asked(options.pop("iters", None), options.pop("iterations", None))
        if len(self.iters or ()) > 1:
            raise InputError("a Monitor looks at one iteration count; make one for each")
        self.asked = set(asked)
        self.analyses = instances_of({name: USUAL.get(name, name) for name in names}, options, seed)
        with own_randomness([], seed):  # a loader that shuffles draws from the generator that training uses
            self.batches = first_batches(batches, examples)
        self.rows: list[dict[str, float]] = []
        self.parents: list[dict[str, Tensor]] = []  # for each row, those of a sample of each layer's inputs
        self._notes: list[str] = []
        self._reported: set[str] = set()
        self._previous: int | None = None
        self._offset = 0  # the steps of earlier epochs, for a caller whose count starts again
        self._try_out()

    def __repr__(self) -> str:
        return f"<Monitor every {self.every} steps: {len(self.rows):,} rows>"

    def step(self, step: int | None = None) -> dict[str, float] | None:
        """Call this at every training step. If a row is due, it is added, logged and returned; otherwise None is.

        Without `step`, the calls are counted. If `step` starts again from 0, as it may with each epoch, the monitor
        keeps counting upwards.
        """
        previous = self._previous
        following = 0 if previous is None else previous + 1
        if step is not None and previous is not None and int(step) + self._offset < previous:
            self._offset = following - int(step)
        self._previous = step = following if step is None else int(step) + self._offset
        # A caller may skip the round number, or repeat a step while gradients accumulate.
        due = step % self.every == 0 if previous is None else step // self.every != previous // self.every
        return self.look(step) if due else None

    def look(self, step: int) -> dict[str, float]:
        """Add a row for `step` now, and return it. An analysis that fails is reported once, and training goes on."""
        row: dict[str, float] = {"step": step}
        results = self._results({**self.analyses, "parents": ChosenParents()})
        sampled = results.pop("parents", None)
        for name, result in results.items():
            row |= {key if name in USUAL else f"{name}.{key}": value for key, value in result.numbers().items()}
        self.rows.append(row)
        self.parents.append(ChosenParents.sample(sampled) if sampled else {})
        try:
            if self.log:
                self.log(dict(row))
        except Exception as error:
            self._report_once("its logger", step, error)
        return dict(row)

    @property
    def table(self) -> pd.DataFrame:
        """The rows so far. `saturation` is the share of inputs that already had the parent of the latest row."""
        return pd.DataFrame([row | more for row, more in zip(self.rows, saturation(self.parents), strict=True)])

    def plot(self, caption: str = "", *, figure: AnyFigure | None = None) -> AnyFigure:
        """Draw each measure against the step, with a line for each layer, and return the figure."""
        return plot_training(self.table, caption, figure=figure)

    def save(self, folder: str | Path, *, model: str = "", overwrite: bool = False) -> list[Path]:
        """Write `training.csv` and its figure to `folder`, and return their paths.

        `model` names the model in the table. Earlier files move to the sub-folder `earlier`, unless `overwrite` is set.
        """
        data = self.batches[0].dataset
        source = {"model": model or LiveModel(self.model).name, "data": data.description if data else "unnamed batches"}
        return save_training(self.table.assign(**source), Path(folder), overwrite)

    def _try_out(self) -> None:
        """Run the model once now, so that a model that does not fit its data fails before any training."""
        if any(map(nn.parameter.is_lazy, self.model.parameters())):  # a run would draw its weights
            return
        with blaming("the model cannot run on its examples"), self._as_in_a_test():
            model = self._adapter()
            run = model.observed(next(model.batches(self.batches)), None, {LINKS})
        with suppress(NotApplicable):
            _ = run.truth  # refuses a label that the model has no class for
        if model.no_links and not self.asked:
            model.note(f"Monitor records no routing: {model.no_links}")

    def _results(self, analyses: dict[str, Any]) -> dict[str, Result]:
        try:
            with self._as_in_a_test():
                by = {name: self.by or "" for name in self.analyses if name in analyses}
                results = analyze(self._adapter(), self.batches, analyses, self.iters, by=by, seed=self.seed, skip=True)
            for result in results.values():
                result.numbers()  # here, where a failure is caught
        except Exception as error:
            if len(analyses) > 1:  # one at a time, so that the sound ones are kept
                return dict(chain.from_iterable(self._results({name: x}).items() for name, x in analyses.items()))
            self._report_once(f"the analysis {next(iter(analyses))}", self._previous, error)
            return {}
        for name in self.asked & results.left_out.keys():
            self._report_once(f"the analysis {name}", self._previous, InputError(results.left_out[name]))
        return dict(results)

    def _adapter(self) -> LiveModel:
        """A new one for each look, since an adapter puts the model back to the state in which it met it."""
        model = LiveModel(self.model, self.seed, {self.by} if self.by else set())
        model.notes = self._notes
        return model

    def _as_in_a_test(self) -> ExitStack:
        """Turn off inference mode and autocast, which would pass weights cast without gradients to the next step."""
        stack = ExitStack()
        stack.enter_context(torch.inference_mode(False))
        for kind in {"cpu", *(weight.device.type for weight in self.model.parameters())}:
            stack.enter_context(torch.autocast(kind, enabled=False))
        return stack

    def _report_once(self, what: str, step: int | None, error: Exception) -> None:
        reason = f"{type(error).__name__}: {first_line(error)}"
        known = {what, NotFinite.__name__ if isinstance(error, NotFinite) else reason}  # one NaN fails them all
        if not self._reported & known:
            logger.warning("Monitor: %s failed at step %s, and training goes on (%s)", what, step, reason)
        self._reported |= known
