"""One batch at several iteration counts, without doing twice what the counts share."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from routelens.capture.adapter import LINKS, RERUNS, STEPS, Wanted
from routelens.capture.captured import CapturedBatch
from routelens.capture.counts import HOW_TO_NAME
from routelens.data.batch import Batch
from routelens.routing import RoutingResult

if TYPE_CHECKING:
    from routelens.capture.live import LiveModel


class Sweep:
    def __init__(self, model: LiveModel) -> None:
        self.model = model
        self._verified: dict[tuple[int, ...], bool] = {}

    def runs(self, batch: Batch, wanted: Wanted) -> Iterator[CapturedBatch]:
        """Yield `batch` at each wanted count. The longest run comes first, and the model's own count last."""
        model, counts = self.model, sorted(filter(None, wanted), reverse=True)
        if counts and not (model.own_layers or model.control.layers):
            run = model.observed(batch, None, {STEPS, LINKS}.union(*wanted.values()))
            why = f"the iteration count of {model.description} could not be set; if it has one, {HOW_TO_NAME}"
            yield from model.step_by_step(run, wanted, why)
            return
        reusable: dict[str, Any] = {}
        if counts:
            shared = [count for count in counts[1:] if wanted[count] <= {LINKS, STEPS}]
            shared = shared if shared and self._steps_are_shared(counts[0], shared) else []
            longest = self._run(batch, counts[0], wanted[counts[0]] | ({STEPS, RERUNS} if len(wanted) > 1 else set()))
            yield longest
            reusable = longest.reusable = dict(list(longest.reusable.items())[:2])
        for count in counts[1:]:
            if count in shared:
                yield longest.first_steps(count)
            elif count in wanted:
                yield self._run(batch, count, wanted[count], _after(reusable, count))
        if None in wanted:
            yield model.observed(batch, None, wanted[None], _after(reusable, None))

    def _run(self, batch: Batch, count: int, needs: Any, reused: dict[str, Any] | None = None) -> CapturedBatch:
        model = self.model
        # A lone sum may be a plain mean, in which no links can be found. They are those of a longer run's first step.
        may_hide = count == 1 and bool(model.control.layers)
        run = model.observed(batch, count, (needs - {LINKS}) | {STEPS} if may_hide else needs, reused)
        if may_hide and not model.control.layers <= run.trace.keys():
            longer = model.observed(batch, 2, needs | {STEPS}).first_steps(1).trace
            run.trace = {name: run.trace.get(name, layer) for name, layer in longer.items()}
        model.control.verify(run.trace, count)
        return run

    def _steps_are_shared(self, longest: int, counts: list[int]) -> bool:
        """Whether each shorter run gives, bit for bit, the first steps of the longest, on a few examples.

        It fails in a later layer, whose inputs change with the count, and where a run's last step is special.
        """
        if self.model.own_layers:  # these share their first layer, and no other would pass
            return False
        if (key := (longest, *counts)) not in self._verified:
            long = self._run(self.model.sample, longest, {STEPS}).trace
            # A layer whose links do not move on these examples would pass, whatever it does on others.
            iterated = [layer.links for layer in long.values() if layer.iterations > 1]
            moves = bool(iterated) and not any(torch.equal(links[0], links[-1]) for links in iterated)
            self._verified[key] = moves and all(
                name in long
                and layer.iterations <= long[name].iterations
                and all(map(torch.equal, layer.links, long[name].links))
                for count in sorted(counts)
                for name, layer in self._run(self.model.sample, count, {STEPS}).trace.items()
            )
        return self._verified[key]


def _after(outputs: dict[str, Any], count: int | None) -> dict[str, Any]:
    """What a built-in model's stem and first layer would give in a run of `count` iterations."""
    parts = dict(list(outputs.items())[:1])
    for name, result in list(outputs.items())[1:]:
        if count and isinstance(result, RoutingResult):
            parts[name] = result.after(count)
    return parts
