"""Runs each forward pass of someone else's model on a tape, for `capture` to read and `editing` to change."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function

from routelens.capture.discover import operations as ops
from routelens.capture.discover.layer import HOW_TO_MARK
from routelens.capture.discover.recorder import Alter, Key, OpRecorder, tensors_in
from routelens.capture.discover.search import Entries, LayerSearch, where
from routelens.capture.discover.steps import Step
from routelens.capture.state import preserved
from routelens.errors import InputError
from routelens.models import CapsuleLayer
from routelens.models.wrapping import named_modules, unwrapped

log = logging.getLogger("routelens")

FUSED = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)

Edit = Callable[[str, int, Tensor], Tensor]
Reader = Callable[[LayerSearch, OpRecorder], None]


@dataclass
class ModelCache:
    """What is known of a model from its earlier passes. It refers to no tensor and to no module."""

    surveys: deque[LayerSearch] = field(default_factory=lambda: deque(maxlen=32))
    entries: Entries = field(default_factory=dict)
    by_setting: dict[Any, LayerSearch] = field(default_factory=dict)
    said: set[str] = field(default_factory=set)

    def warn_once(self, message: str) -> None:
        if message not in self.said:
            self.said.add(message)
            log.warning("%s", message)


_CACHES: WeakKeyDictionary[nn.Module, ModelCache] = WeakKeyDictionary()


def cache_of(model: nn.Module) -> ModelCache:
    return _CACHES.setdefault(unwrapped(model), ModelCache())


def search_of(model: nn.Module, tape: OpRecorder) -> LayerSearch:
    """A pass that made the very same calls as an earlier one needs no new analysis."""
    memory = cache_of(model)
    survey = next((each for each in memory.surveys if each.flow.nodes == tape.nodes), None)
    if survey is None:
        ours = {name for name, module in named_modules(model) if isinstance(module, CapsuleLayer)}
        known = len(memory.entries)
        survey = LayerSearch(tape.nodes, memory.entries, ours)
        if len(memory.entries) > known:  # earlier passes may have held links that could not be recognised then
            memory.surveys.clear()
        memory.surveys.appendleft(survey)
    return survey


def nothing_found(model: nn.Module, survey: LayerSearch) -> InputError:
    if survey.problems:
        return InputError(survey.problems[0])
    name = type(unwrapped(model)).__name__
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        return InputError(f"no routing was found in {name}: TorchScript cannot be watched, so give the plain module")
    lines = ", ".join(dict.fromkeys(where(survey.flow.nodes[index].site) for index in survey.left_out[:3]))
    reason = f"its softmax ({lines}) is attention or a read-out" if lines else "it calls no softmax"
    if not lines and (logs := [node.site for node in survey.flow.nodes if node.name.endswith("log_softmax")]):
        reason = f"it calls log_softmax ({where(logs[0])}), and only a plain softmax is followed"
    return InputError(f"no routing was found in {name}: {reason}. If it does route, {HOW_TO_MARK}")


class ForwardWatcher:
    """Stands in for a model's `forward`. Unlike a hook, it also serves callers of `.forward` itself."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.forward = model, model.forward
        self.readers: dict[Reader, bool] = {}  # whether each needs every tensor of the pass
        self.edits: list[Edit] = []
        self.alter: Alter | None = None  # for trials that change other tensors than links
        self.passes = 0
        self.tape: OpRecorder | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy of the model outlives the block, so it is not watched."""
        return deepcopy(self.forward, memo)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.tape is not None:  # a model that calls itself
            return self.forward(*args, **kwargs)
        planned = self._rehearsed(args, kwargs) if self.edits else None
        tape = OpRecorder(
            self.model, any(self.readers.values()), self.alter if planned is None else self._editor(planned)
        )
        self.passes += 1
        output = self._run(tape, args, kwargs)
        survey = search_of(self.model, tape)
        if planned is not None:
            _refuse_bypassed_marks(survey)
        if planned is not None and any(_plan(planned).get(key) != step for key, step in _plan(survey).items()):
            raise InputError(
                "the links cannot be replaced: the model routes in another order from one pass to the next"
            )
        with torch.no_grad():
            for reader in self.readers:
                reader(survey, tape)
        return output

    def _run(self, tape: OpRecorder, args: Any, kwargs: Any) -> Any:
        args, kwargs = tape.inputs((args, kwargs))
        self.tape = tape
        try:
            with _attention_in_one_piece(self.model), tape:
                return self.forward(*args, **kwargs)
        finally:
            self.tape = None

    def _rehearsed(self, args: Any, kwargs: Any) -> LayerSearch:
        """Links are replaced before they are used, but their axes are known only afterwards: so run once ahead."""
        counts = [x for module in self.model.modules() for x in vars(module).values() if isinstance(x, int)]
        counts += [x for x in (*args, *kwargs.values()) if isinstance(x, int)]
        setting = (*(tensor.shape for tensor in tensors_in([args, kwargs])), *counts)
        known = cache_of(self.model).by_setting
        if setting not in known:
            tape = OpRecorder(self.model)
            with preserved(self.model), torch.no_grad():
                self._run(tape, [arg.clone() if isinstance(arg, Tensor) else arg for arg in args], kwargs)
            if len(known) >= 32:
                known.clear()
            known[setting] = search_of(self.model, tape)
        return known[setting]

    def _editor(self, survey: LayerSearch) -> Alter:
        steps = {
            survey.flow.keys[step.node]: (layer.name, number, step)
            for layer in survey.layers
            for number, step in enumerate(layer.steps)
        }
        return lambda key, tensor: self._edited(*steps[key], tensor) if key in steps else tensor

    def _edited(self, name: str, number: int, step: Step, tensor: Tensor) -> Tensor:
        if step.chosen is not None:
            raise InputError(f"the links of {name} cannot be replaced: it picks its experts before its softmax")
        links = step.layout.read(tensor).clone()
        for edit in self.edits:
            links = edit(name, number, links)
            if links.shape != step.layout.shape:
                raise InputError(f"an edit of {name} gave the shape {list(links.shape)}, not {list(step.layout.shape)}")
        edited = step.layout.write(tensor, links)
        shared = not all(span.stride or span.size == 1 for span in step.layout.spans)
        if shared and not torch.allclose(step.layout.read(edited), links.to(torch.float32), rtol=1e-2, equal_nan=True):
            cache_of(self.model).warn_once(
                f"{name} keeps one set of links for all images or positions at some steps; "
                "there, the replacement for the first one serves for all"
            )
        return edited


def _refuse_bypassed_marks(survey: LayerSearch) -> None:
    """In an edited pass, `mark` returns other links than it was given. The model must go on with those."""
    flow, marked = survey.flow, [layer for layer in survey.layers if layer.kind == "mark"]
    if not marked:
        return
    products = [index for index, node in enumerate(flow.nodes) if node.name in ops.PRODUCTS | ops.CONTRACTIONS]
    factors = {flow.original(each) for index in products for each in flow.nodes[index].operands}
    for layer in marked:
        for node in (step.node for step in layer.steps):
            given = flow.original(flow.nodes[node].operands[0])
            if given in factors and not any(flow.depends(each, node) for each in products):
                raise InputError(
                    f"the replaced links of {layer.name!r} were never used: the model drops what the mark at "
                    f"{where(flow.nodes[node].site)} returns; write c = routelens.mark(c) before c is used"
                )


def _plan(survey: LayerSearch) -> dict[Key, tuple[str, int, Any]]:
    return {
        survey.flow.keys[step.node]: (layer.name, number, step.layout)
        for layer in survey.layers
        for number, step in enumerate(layer.steps)
    }


@contextmanager
def watching(model: nn.Module) -> Iterator[ForwardWatcher]:
    """Nested blocks share one watch, so a capture sees the edited links whichever came first."""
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
    """Torch's attention layers leave their fused path, and round otherwise, if they see a tape. Hide it from them."""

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
