"""Running a model over batches, at one or many iteration counts, for an analysis to watch."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from routelens.analyses.batching import labelled
from routelens.capture import LayerTrace, Recording, Trace, capture
from routelens.capture.counts import dial_of
from routelens.capture.discover.watch import cache_of
from routelens.capture.hooks import is_foreign, own_layers
from routelens.capture.recording import Stored, write_recording
from routelens.capture.scores import class_scores
from routelens.capture.wrappers import require_module
from routelens.errors import InputError
from routelens.iterations import checked_counts
from routelens.models import CapsuleLayer, Network, rerouted
from routelens.models.wrapping import unwrapped

Counts = int | str | Iterable[int] | None


@dataclass
class Pass:
    """One batch at one iteration count."""

    iterations: int | None  # None: as the model is set
    labels: Tensor | None
    output: Any  # what the model returned
    trace: Trace

    @property
    def scores(self) -> Tensor:
        """The class scores [batch, classes]."""
        return class_scores(self.output, self.trace)

    def required_labels(self, analysis: str) -> Tensor:
        if self.labels is None:
            raise InputError(f"{analysis} needs labels: give batches of (images, labels)")
        return self.labels


class Tally:
    """An analysis that is fed one pass at a time, so that several can share the same runs of a model."""

    def update(self, each: Pass) -> None:
        raise NotImplementedError

    def over(self, runs: Iterable[Pass]) -> Self:
        for each in runs:
            self.update(each)
        return self


def passes(
    model: nn.Module,
    batches: Iterable[Any] | None,
    iters: Counts = None,
    *,
    links: bool = True,
    vote_sums: bool = False,
) -> Iterator[Pass]:
    """Every batch at every count, in evaluation mode and without gradients. `batches` is read only once.

    A saved trace stands for both a model and its batches.
    """
    counts = None if iters is None else checked_counts(iters)
    if (links or counts) and isinstance(model, Network) and not model.stage_names:
        raise InputError(f"{model.info.get('arch', 'this model')} is a CNN: it has no routed layer")
    for each in (
        _stored(model, counts) if isinstance(model, Recording) else _live(model, batches, counts, links, vote_sums)
    ):
        if links:
            vet_links(model, each.trace)
        yield each


def vet_links(model: nn.Module, trace: Trace) -> None:
    """Refuse links that are not finite, and warn of those that are normalised over another axis than the outputs."""
    for name, layer in trace.items():
        links = layer.links[-1]
        if not links.sum().isfinite():
            raise InputError(f"the links of layer {name} are not finite: look for NaN in the images and weights")
        # Our own routers cannot reach the batch or the positions, but a scaled baseline may sum to 1 over them.
        axes = range(links.ndim - 1) if is_foreign(model) else [-2]
        if any(normalised_over(links, axis) for axis in axes):
            cache_of(model).warn_once(
                f"The links of layer {name!r} sum to 1 over another axis than the outputs, so these results "
                "do not mean what they should; run `routelens check` on the model"
            )


def sums_to_one(links: Tensor, axis: int) -> bool:
    return bool(((links.sum(axis) - 1).abs() < 1e-3).all())


def normalised_over(links: Tensor, axis: int) -> bool:
    """Whether they sum to 1 over `axis`, and not over the outputs."""
    return links.shape[axis] > 1 and sums_to_one(links, axis) and not sums_to_one(links, -1)


def is_collapsed(model: nn.Module) -> bool:
    """Whether `train` left it hardly better than guessing."""
    model = unwrapped(model)
    about = model.info if isinstance(model, Network) else model.index if isinstance(model, Recording) else {}
    return bool(about.get("collapsed"))


def record(model: nn.Module, batches: Iterable[Any], path: str | Path, iters: Counts = None, **about: Any) -> Recording:
    """Save the trace of every batch at every count, with the labels and scores, and `about` in its index."""

    def stored(each: Pass) -> Stored:
        with suppress(InputError):  # a model without class scores still has links
            return Stored(each.iterations, each.labels, each.scores, each.trace)
        return Stored(each.iterations, each.labels, None, each.trace)

    require_module(model)
    about = {"collapsed": is_collapsed(model)} | about
    write_recording(Path(path), map(stored, passes(model, batches, iters, vote_sums=True)), about)
    return Recording(path)


def _stored(recording: Recording, counts: list[int] | None) -> Iterator[Pass]:
    return (Pass(each.iterations, each.labels, each.scores, each.trace) for each in recording.stored(counts))


def _live(
    model: nn.Module, batches: Iterable[Any] | None, counts: list[int] | None, links: bool, vote_sums: bool
) -> Iterator[Pass]:
    for images, labels in labelled(model, () if batches is None else batches):
        for each in runs(model, images, counts, links, vote_sums):
            each.labels = labels
            yield each


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients. Each module gets its own mode back."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def runs(
    model: nn.Module, images: Tensor, counts: list[int] | None, links: bool = True, vote_sums: bool = False
) -> Iterator[Pass]:
    """One batch at every count."""
    # Nothing is yielded from inside a `with`: the model must be as it was whenever the caller has control.
    if counts and isinstance(model, Network):
        yield from _sweep(model, images, counts, vote_sums)
        return
    foreign = is_foreign(model)
    for count in counts or [None]:  # type: ignore[list-item]
        with ExitStack() as stack:
            stack.enter_context(evaluating(model))
            dial = dial_of(model, images) if foreign and count else None
            if count:
                stack.enter_context(rerouted(model, iterations=count))
            if count and dial:
                stack.enter_context(dial.set_to(model, count))
            # The last routed layer helps to tell a foreign model's class scores from its other outputs.
            trace = stack.enter_context(capture(model, vote_sums=vote_sums, required=links)) if links or foreign else {}
            output = model(images.clone() if foreign else images)  # it may change its input in place
        if count and dial:
            dial.verify(trace, count)
        yield Pass(count, None, output, trace)


def can_set_iterations(model: nn.Module, images: Tensor) -> bool:
    if not is_foreign(model):
        return bool(own_layers(model))
    with suppress(InputError), evaluating(model):
        return bool(dial_of(model, images))
    return False


def _sweep(model: Network, images: Tensor, counts: list[int], vote_sums: bool) -> Iterator[Pass]:
    """Step k of a long run equals a k-step run only in the first routed layer: share that much, rerun the rest."""
    name = model.stage_names[0]
    first = model.get_submodule(name)
    with evaluating(model), rerouted(first, iterations=counts[-1]):
        primary = model.stem(model.prepare(images))
        longest = first(*primary) if isinstance(first, CapsuleLayer) else None
    for count in counts:
        with evaluating(model), rerouted(model, iterations=count):
            shared = {} if longest is None else {name: longest.after(count)}
            outcome = model.run_from(shared.get(name, primary), len(shared))
            trace = {key: LayerTrace.of(result, vote_sums) for key, result in (shared | outcome.routed).items()}
        yield Pass(count, None, outcome.scores, trace)
