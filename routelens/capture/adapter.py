"""The one interface through which every analysis meets a built-in model, a user's model or a saved trace."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Set
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from routelens.capture.captured import CapturedBatch
from routelens.capture.trace import normalised_over
from routelens.data.classes import ModelClasses
from routelens.errors import NotApplicable, NotFinite

if TYPE_CHECKING:
    from routelens.capture.live import LiveModel

log = logging.getLogger("routelens")

# What an analysis may need of a run. Whatever none of them needs is not computed or kept.
LINKS = "links"  # those of each layer's last two steps
STEPS = "steps"  # the links of every step
OUTPUTS = "outputs"  # the class scores, and each layer's activations
BEFORE_ROUTING = "before routing"  # each layer's vote sums and first scores
POSES = "poses"  # each layer's outputs
VOTES = "votes"  # each layer's votes, which are many times the size of its links
RERUNS = "reruns"  # the model will be run again on the same batch

Wanted = Mapping[int | None, Set[str]]  # the needs at each iteration count; None is the model's own
USUAL_COUNTS = list(range(1, 11))


class Adapter(ABC):
    """A model as the analyses see it. It serves one pass over the data, and gathers `notes` for the results."""

    name: str  # what a saved table calls the model
    description: str  # what a caption calls it
    foreign = True  # it may route in code that is not ours
    classes = ModelClasses()
    collapsed = False  # `train` left it hardly better than guessing
    no_links = ""  # why it has no routed layer, if it has none
    fixed_count = ""  # why its iteration count could not be set, if it could not
    own_count: int | None = None  # the count to ask for, to see the model as it is

    def __init__(self) -> None:
        self.notes: list[str] = []
        self._checked: set[tuple[str, int | None]] = set()

    @abstractmethod
    def captured(self, batches: Any, wanted: Wanted) -> Iterator[CapturedBatch]:
        """Yield every batch at every wanted count. `batches` is read once, and `wanted` may shrink on the way."""

    @abstractmethod
    def live(self) -> LiveModel:
        """Return this adapter if it can run the model. A saved trace raises `NotApplicable`."""

    def default_counts(self, sweep: bool) -> list[int]:
        """The counts to analyse where none are asked for. With none, the model runs as it is."""
        return USUAL_COUNTS if sweep else []

    def note(self, text: str) -> None:
        if text and text not in self.notes:
            self.notes.append(text)
            log.warning("%s", text)

    def data_name(self, run: CapturedBatch) -> str:
        """What a saved table calls the data that `run` is from."""
        source = run.data.dataset or run.data.texts
        return source.description if source else "unnamed batches"

    def caption(self, run: CapturedBatch, examples: int) -> str:
        """Says in a line what was measured."""
        s = "s" * (examples != 1)
        if texts := run.data.texts:
            passages = f"{examples:,} passage{s} of {texts.description}"
            return f"{self.description}; {passages}, of up to {texts.length:,} tokens"
        if not (data := run.data.dataset):
            return f"{self.description}; {examples:,} example{s}"
        moves = f", {data.moves}" if str(data.moves) else ""
        return f"{self.description}; {examples:,} {data.split} {data.noun}{s} from the data set '{data.name}'{moves}"

    def check_links(self, run: CapturedBatch) -> None:
        """Refuse links that are not finite, and note those that are normalised over another axis than the outputs."""
        for name, layer in run.trace.items():
            links = layer.links[-1]
            if not links.sum().isfinite():
                raise NotFinite(f"the links of layer {name!r} are not finite: look for NaN in the inputs and weights")
            if (name, run.iterations) in self._checked:
                continue
            self._checked.add((name, run.iterations))
            # Our own routers cannot reach the batch or the positions, but a scaled baseline may sum to 1 over them.
            if any(normalised_over(links, axis) for axis in (range(links.ndim - 1) if self.foreign else [-2])):
                self.note(
                    f"The links of layer {name!r} sum to 1 over an axis other than the outputs, so these results "
                    "may mislead; run `routelens check` on the model."
                )

    def step_by_step(self, run: CapturedBatch, wanted: Wanted, why: str) -> Iterator[CapturedBatch]:
        """For a model whose count cannot be set, yield the first steps of one run. `why` is the reason to give."""
        steps = max((layer.iterations for layer in run.trace.values()), default=0)
        self.fixed_count = why
        if not (given := [count for count in wanted if count is None or count <= steps]):
            raise NotApplicable(self.no_links or why)
        if steps > 1 and any(given):
            self.note(
                f"The results for k iterations are read from step k of the model's own run of {steps}, because {why}."
            )
        for count in given:
            yield run.first_steps(count) if count and count < steps else replace(run, iterations=count)
