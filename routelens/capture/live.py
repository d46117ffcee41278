"""The adapter of a model that can be run, be it built in or a user's own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from routelens.capture.adapter import BEFORE_ROUTING, LINKS, POSES, RERUNS, STEPS, VOTES, Adapter, Wanted
from routelens.capture.calling import call, check_range, describe, reusing
from routelens.capture.captured import CapturedBatch
from routelens.capture.counts import IterationControl
from routelens.capture.discover.recorder import tensors_in
from routelens.capture.discover.watch import Edit
from routelens.capture.hooks import capture, editing, is_foreign, own_layers
from routelens.capture.padding import TokenAxes
from routelens.capture.state import Attributes, ModelState, own_randomness
from routelens.capture.sweep import Sweep
from routelens.data.batch import Batch, read_batches
from routelens.data.classes import ModelClasses
from routelens.devices import true_float32
from routelens.errors import InputError
from routelens.models import rerouted
from routelens.models.network import network_of

GUARDED_BYTES = 2**26  # This much of a user's tensors is copied, in case the forward pass writes to them.
SAMPLE = 2  # The examples that a model is tried out on. Many models would squeeze a batch of 1 away.


class LiveModel(Adapter):
    """A model that can be run. Every run of a batch starts from the same state and random numbers, and changes nothing.

    `unused_keys` are keys of dict batches that the model need not take.
    """

    def __init__(self, model: nn.Module, seed: int = 0, unused_keys: Set[str] = frozenset()) -> None:
        super().__init__()
        self.module, self.seed, self.unused_keys = model, seed, unused_keys
        self.name, self.description = describe(model)
        self.device = next((tensor.device for tensor in (*model.parameters(), *model.buffers())), None)
        self.foreign, self.own_layers = is_foreign(model), own_layers(model)
        # What a built-in model says of itself. Of a user's own model, none of it is known.
        network = network_of(model)
        self.task = network.task if network else None
        self.info = network.info if network else {}
        self.scores_are_lengths = bool(network and network.scores_are_lengths)
        self.collapsed = bool(self.info.get("collapsed"))
        trained_on = self.info.get("data_name") or self.info.get("settings", {}).get("data", "")
        self.classes = ModelClasses(tuple(self.task.classes) if self.task else None, trained_on)
        if network and not self.foreign and not self.own_layers:
            self.no_links = f"{self.description} has no routed layer"
        self._state = ModelState(model, GUARDED_BYTES if self.foreign else 0)
        self._gained: Attributes = {}
        self._first: Batch | None = None
        self._form: Callable[[Tensor], Tensor] | None = None
        self._sweep, self._token_axes = Sweep(self), TokenAxes(self)

    def live(self) -> LiveModel:
        return self

    def batches(self, given: Any) -> Iterator[Batch]:
        """Yield the batches on the model's device, and in a form that it takes."""
        for batch in read_batches(() if given is None else given):
            batch = batch.to(self.device)
            check_range(self.module, batch)
            if self._first is None:
                self._form = self._form_that_fits(batch)
            batch = batch.with_inputs(self._form) if self._form else batch
            self._first = self._first or batch
            yield batch

    def captured(self, batches: Any, wanted: Wanted) -> Iterator[CapturedBatch]:
        # Nothing is yielded from inside a `with`: the model must be as it was whenever the caller has control.
        for batch in self.batches(batches):
            yield from self._sweep.runs(batch, wanted)
        self._keep_harmless_attributes()

    def observed(
        self, batch: Batch, count: int | None, needs: Set[str], reused: dict[str, Any] | None = None
    ) -> CapturedBatch:
        """A run whose trace has all that an analysis with these `needs` may read."""
        try:
            run = self.run(batch, count, needs, reused)
        except InputError as error:
            if LINKS not in needs or (run := self.run(batch, count, needs - {LINKS})).trace:
                raise
            self.no_links = str(error)  # what needs no links goes on
        gained = self._gained
        if batch.real_tokens is not None and needs & {LINKS, STEPS}:
            self._token_axes.mark(run)
        if BEFORE_ROUTING in needs and run.trace:
            self._score_before_routing(run)
        self._gained = gained
        return run

    def rerun(self, run: CapturedBatch, edit: Edit, layers: Iterable[str]) -> CapturedBatch:
        """`run` again, with `edit` applied to the links of `layers`. Its trace may lack the layers before them."""
        chosen = set(layers)
        stages = {name.partition(".")[0] for name in chosen}
        reused = {name: run.reusable[name] for name in takewhile(lambda name: name not in stages, run.reusable)}

        def in_chosen(name: str, step: int, links: Tensor) -> Tensor:
            return edit(name, step, links) if name in chosen else links

        return self.run(run.data, run.iterations, reused=reused, edit=in_chosen)

    def run(
        self,
        batch: Batch,
        count: int | None = None,
        needs: Set[str] = frozenset(),
        reused: dict[str, Any] | None = None,
        edit: Edit | None = None,
        gradients: bool = False,
    ) -> CapturedBatch:
        """One forward pass. The parts of the model in `reused` return that, and do not run."""
        options: dict[str, Any] = {
            "vote_sums": BEFORE_ROUTING in needs,
            "poses": POSES in needs,
            "votes": VOTES in needs,
            "required": LINKS in needs and not self.no_links,
            "last_steps": None if needs & {STEPS, BEFORE_ROUTING} else 2,
        }
        with self.running(batch, count), torch.set_grad_enabled(gradients), ExitStack() as stack:
            outputs = stack.enter_context(reusing(self.module, reused or {}, keep=RERUNS in needs))
            if edit:
                stack.enter_context(editing(self.module, edit))
            trace = stack.enter_context(capture(self.module, **options))
            output = call(self.module, batch, self.unused_keys)
        return CapturedBatch(self, batch, count, output, trace, outputs)

    @contextmanager
    def running(self, batch: Batch, count: int | None = None) -> Iterator[None]:
        """Evaluation mode without gradients, at `count` iterations, with the random draws that belong to `batch`."""
        settings = self.control.settings(count) if count else []
        settings += [rerouted(self.module, iterations=count)] if count and self.own_layers else []
        seed = int(np.random.SeedSequence([self.seed, int(batch.examples[0])]).generate_state(1)[0])
        try:
            with own_randomness(filter(None, [self.device]), seed), torch.no_grad(), ExitStack() as stack:
                if self.device and self.device.type == "cuda":
                    stack.enter_context(true_float32())
                self.module.eval()
                for setting in settings:
                    stack.enter_context(setting)
                yield
        finally:
            self._gained = self._state.restore()

    @cached_property
    def sample(self) -> Batch:
        """A few examples to try the model out on, or the first batch if it takes no other size."""
        assert self._first is not None
        with suppress(Exception):
            return self.run(_first_few(self._first)).data
        return self._first

    @cached_property
    def control(self) -> IterationControl:
        return IterationControl.find(self) if self.foreign else IterationControl()

    def _form_that_fits(self, batch: Batch) -> Callable[[Tensor], Tensor] | None:
        forms = batch.dataset.other_forms(self.task.window if self.task else None) if batch.dataset else {}
        for words, form in {"": None, **forms}.items() if forms else ():
            with suppress(Exception):  # if no form fits, the run that follows says why
                self.run(_first_few(batch).with_inputs(form) if form else _first_few(batch))
                self.note(words and f"The model cannot take the images as they are, so it is given them {words}.")
                return form
        return None

    def _score_before_routing(self, run: CapturedBatch) -> None:
        """For a layer that is not squashed, get the scores before routing by rerunning with its first links."""
        name, layer = [*run.trace.items()][-1]
        if layer.activations is None and layer.vote_sums is not None:
            with suppress(InputError):
                layer.first_scores = self.rerun(run, lambda *_: layer.links[0], [name]).scores

    def _keep_harmless_attributes(self) -> None:
        """Restore attributes that a forward pass set, such as `self.last_links = c`, unless they change the output."""
        if not (gained := self._gained):
            return
        with suppress(Exception):
            clean = tensors_in(self.run(self.sample).output)
            _set(self._gained)
            if all(map(torch.equal, clean, tensors_in(self.run(self.sample).output))):
                _set(gained)


def _first_few(batch: Batch) -> Batch:
    return batch.take(torch.arange(min(SAMPLE, len(batch))))


def _set(attributes: Attributes) -> None:
    for (module, name), value in attributes.items():
        vars(module)[name] = value
