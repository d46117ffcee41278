"""Records each forward pass of someone else's model, for `capture` to read and `editing` to change."""

from __future__ import annotations

import logging
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function

from routelens.capture.discover.edits import Edit, StepEditor, edited, steps_by_key
from routelens.capture.discover.gate_edits import Call, GateEditor, GatePlan, copied, plan_gates
from routelens.capture.discover.marks import refuse_dropped_marks
from routelens.capture.discover.recorder import Alter, Key, OpRecorder, our_fault, tensors_in
from routelens.capture.discover.search import Entries, LayerSearch
from routelens.capture.discover.steps import Step
from routelens.capture.discover.values import ValueStore
from routelens.capture.state import preserved
from routelens.devices import making_tensors_on
from routelens.errors import InputError
from routelens.models import CapsuleLayer
from routelens.models.wrapping import named_modules, unwrapped

log = logging.getLogger("routelens")

FUSED = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
HOST = torch.device("cpu")  # where the search does its own sums, wherever the model makes its tensors
REMEMBERED = 32  # searches and plans for each model


class Reader(NamedTuple):
    """Something that looks at each pass, and which values it needs."""

    read: Callable[[LayerSearch, OpRecorder], None]
    votes: bool = False
    everything: bool = False
    last_steps: int | None = None


class EditPlan(NamedTuple):
    steps: dict[Key, tuple[str, int, Step]]
    gates: dict[Call, list[GatePlan]]


@dataclass
class ModelCache:
    """What is known of a model from its earlier passes. It refers to no tensor and to no module."""

    searches: deque[LayerSearch] = field(default_factory=lambda: deque(maxlen=REMEMBERED))
    entries: Entries = field(default_factory=dict)
    plans: dict[Any, EditPlan] = field(default_factory=dict)
    said: set[str] = field(default_factory=set)

    @property
    def has_only_gates(self) -> bool:
        return any(each.gates and not each.layers for each in self.searches)

    def warn_once(self, message: str) -> None:
        if message not in self.said:
            self.said.add(message)
            log.warning("%s", message)


_CACHES: WeakKeyDictionary[nn.Module, ModelCache] = WeakKeyDictionary()


def cache_of(model: nn.Module) -> ModelCache:
    return _CACHES.setdefault(unwrapped(model), ModelCache())


class ForwardWatcher:
    """Stands in for a model's `forward`. Unlike a hook, it also serves callers of `.forward` itself."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.cache = model, cache_of(model)
        self.__wrapped__ = model.forward  # this name lets `inspect.signature` see the model's own arguments
        self.readers: list[Reader] = []
        self.edits: list[Edit] = []
        self.alter: Alter | None = None  # for trials that change other tensors than links
        self.passes = 0
        self.rehearsing = False  # whether the pass under way is only a trial, which nobody should record
        self.recorder: OpRecorder | None = None
        self.continues = False  # whether the latest pass went on with the sequences of the one before
        self._caches: list[Any] = []

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy of the model outlives the block, so it is not watched."""
        return deepcopy(self.__wrapped__, memo)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.recorder is not None:  # a model that calls itself
            return self.__wrapped__(*args, **kwargs)
        self.passes += 1
        recorder = OpRecorder(self.model, self._store(), self.alter)
        if self.edits:
            output, search = self._edited(recorder, args, kwargs)
        else:
            output, search = self._run(recorder, self.__wrapped__, args, kwargs)
        given = _caches_in([*args, *kwargs.values()])
        self.continues = any(each is earlier for each in given for earlier in self._caches)
        self._caches = given + _caches_in(output.values() if isinstance(output, dict) else ())
        with torch.no_grad(), our_fault(), making_tensors_on(HOST):
            for reader in self.readers:
                reader.read(search, recorder)
        return output

    def _store(self) -> ValueStore:
        limits = [reader.last_steps for reader in self.readers]
        everything = any(
            reader.everything or (reader.votes and not self.cache.has_only_gates) for reader in self.readers
        )
        return ValueStore(everything, None if None in limits else max(filter(None, limits), default=None))

    def _run(self, recorder: OpRecorder, forward: Any, args: Any, kwargs: Any) -> tuple[Any, LayerSearch]:
        args, kwargs = recorder.note_inputs((args, kwargs))
        self.recorder = recorder
        try:
            with _attention_in_one_piece(self.model), recorder:
                output = forward(*args, **kwargs)
        finally:
            self.recorder = None
        with our_fault(), making_tensors_on(HOST):
            return output, self._search(recorder)

    def _search(self, recorder: OpRecorder) -> LayerSearch:
        """A pass that made the very same calls as an earlier one needs no new search."""
        searches, entries = self.cache.searches, self.cache.entries
        search = next((each for each in searches if each.graph.nodes == recorder.nodes), None)
        if search is None:
            ours = {name for name, module in named_modules(self.model) if isinstance(module, CapsuleLayer)}
            known = len(entries)
            search = LayerSearch(recorder.nodes, entries, ours)
            # Earlier passes may have held links that could not be recognised then. Those with gates seldom repeat.
            while searches and (len(entries) > known or (search.gates and len(searches) > 2)):
                searches.pop()
            searches.appendleft(search)
        return search

    def _edited(self, recorder: OpRecorder, args: Any, kwargs: Any) -> tuple[Any, LayerSearch]:
        plan = self._plan(args, kwargs)
        steps = StepEditor(plan.steps, self.edits, self.cache.warn_once)
        gates = GateEditor(plan.gates, partial(edited, self.edits))
        recorder.alter = lambda recorder, index, results: gates(recorder, index, steps(recorder, index, results))
        with self._through(partial(gates.run, recorder), {name for name, _ in plan.gates}) as forward:
            output, search = self._run(recorder, forward, args, kwargs)
        for layer in search.layers:
            if layer.marked:
                refuse_dropped_marks(layer)
        planned = {each.name for plans in plan.gates.values() for each in plans}
        ran = steps_by_key(search, recorder.keys)
        if any(plan.steps.get(key) != step for key, step in ran.items()) or {x.name for x in search.gates} - planned:
            raise InputError(
                "the links cannot be replaced: the model routes in another order from one pass to the next"
            )
        return output, search

    def _plan(self, args: Any, kwargs: Any) -> EditPlan:
        """Where to replace links, from a trial pass, since their axes are known only after they have been used."""
        # While text is generated, only the attention mask grows.
        shaped = [args, {key: value for key, value in kwargs.items() if key != "attention_mask"}]
        setting = (self._setting(args, kwargs), *(tensor.shape for tensor in tensors_in(shaped)))
        if setting not in self.cache.plans:
            if len(self.cache.plans) >= REMEMBERED:
                self.cache.plans.clear()
            self.rehearsing = True
            try:
                self.cache.plans[setting] = self._rehearsed(args, kwargs)
            finally:
                self.rehearsing = False
        return self.cache.plans[setting]

    def _setting(self, args: Any, kwargs: Any) -> tuple[Any, ...]:
        """What may decide which lines a pass runs: the kinds of arguments, and every count or switch of the model."""
        held = [x for module in self.model.modules() for key, x in vars(module).items() if key[0] != "_"]
        objects = {id(x): x if isinstance(x, dict) else getattr(x, "__dict__", {}) for x in held if not callable(x)}
        held += [value for options in objects.values() for value in options.values()]
        given = [*args, *kwargs.values()]
        kinds = [(x.ndim, x.shape[:1]) if isinstance(x, Tensor) else type(x) for x in given]
        return (*kwargs, *kinds, *(x for x in held + given if isinstance(x, int | str)))

    def _rehearsed(self, args: Any, kwargs: Any) -> EditPlan:
        recorder = OpRecorder(self.model, alter=lambda recorder, index, results: results)
        calls: dict[Call, range] = {}
        counts: Counter[str] = Counter()

        def noted(name: str, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
            call, start = (name, counts[name]), len(recorder.nodes)
            counts[name] += 1
            output = forward(*args, **kwargs)
            calls[call] = range(start, len(recorder.nodes))
            return output

        # Torch's own layers hold no gate, and its attention layers must stay in one piece.
        names = {x for x, module in named_modules(self.model) if not x or type(module) not in FUSED}
        with preserved(self.model), torch.no_grad(), self._through(noted, names) as forward:
            search = self._run(recorder, forward, *copied((args, kwargs), self.model))[1]
        return EditPlan(steps_by_key(search, recorder.keys), plan_gates(search.gates, calls))

    @contextmanager
    def _through(self, wrapper: Callable[..., Any], names: set[str]) -> Iterator[Callable[..., Any]]:
        """Have the named modules called as `wrapper(name, module, forward, ...)`. Yields the model's `forward`."""
        with ExitStack() as stack:
            for name, module in named_modules(self.model):
                if name and name in names:
                    stack.enter_context(_forward_replaced(module, partial(wrapper, name, module, module.forward)))
            yield partial(wrapper, "", self.model, self.__wrapped__) if "" in names else self.__wrapped__


def _caches_in(values: Iterable[Any]) -> list[Any]:
    """The key-value caches among `values`, such as a DynamicCache, by which a language model continues a text."""
    return [each for each in values if type(each).__name__.endswith("Cache")]


@contextmanager
def watching(model: nn.Module) -> Iterator[ForwardWatcher]:
    """Watch the model's passes. Nested blocks share one watcher, so a capture always sees the edited links."""
    model = unwrapped(model)
    if isinstance(model, torch.jit.ScriptModule):
        raise InputError("TorchScript cannot be watched; give the plain module")
    if isinstance(watch := vars(model).get("forward"), ForwardWatcher):
        yield watch
    else:
        with _forward_replaced(model, watch := ForwardWatcher(model)):
            yield watch


@contextmanager
def _forward_replaced(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    before = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if before is not None:
            vars(module)["forward"] = before


@contextmanager
def _attention_in_one_piece(model: nn.Module) -> Iterator[None]:
    """Record torch's attention layers as single calls, or they would leave their fused path and round otherwise."""

    def as_one_call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        tensors, forward = tensors_in([args, kwargs]), type(module).forward
        if has_torch_function(tensors):
            return handle_torch_function(forward, tensors, module, *args, **kwargs)
        return forward(module, *args, **kwargs)

    with ExitStack() as stack:
        for module in model.modules():
            if type(module) in FUSED and all(type(part).__module__.startswith("torch.nn") for part in module.modules()):
                stack.enter_context(_forward_replaced(module, partial(as_one_call, module)))
        yield
