"""Running someone's model at another iteration count, through the attribute that holds it."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from routelens.capture.hooks import capture, own_layers
from routelens.capture.state import preserved
from routelens.capture.trace import Trace
from routelens.capture.wrappers import Adapted
from routelens.errors import InputError, unknown
from routelens.models.wrapping import named_modules, unwrapped

log = logging.getLogger("routelens")

LIKELY = re.compile(r"iter|rout|round|step|^r$", re.IGNORECASE)
HOW_TO_NAME = "name the attribute that holds it with --iters-attr NAME, or routelens.adapt(model, iters_attr=NAME)"

Holder = tuple[str, str]  # a module's name, and its attribute, which may be dotted


@dataclass
class IterationControl:
    """The attributes that set a model's iteration counts, found by trial."""

    extra: dict[Holder, int] = field(default_factory=dict)  # sums beyond the attribute's value: some count updates
    unseen: dict[str, int] = field(default_factory=dict)  # for each layer that responds, its sums without links

    @contextmanager
    def set_to(self, model: nn.Module, count: int) -> Iterator[None]:
        for name, unseen in self.unseen.items():
            if count <= unseen:
                raise InputError(
                    f"at an iteration count of {count}, layer {name!r} has nothing to show: {_unseen_sums(unseen)}. "
                    f"Start --iters at {unseen + 1}, or weigh every sum by links: a softmax, or routelens.mark(c)"
                )
        with _holding(model, {holder: count - extra for holder, extra in self.extra.items()}):
            yield

    def verify(self, trace: Trace, count: int) -> None:
        for name, unseen in self.unseen.items():
            if (steps := trace[name].iterations if name in trace else 0) != count - unseen:
                raise InputError(
                    f"at an iteration count of {count}, layer {name!r} should show {count - unseen} step(s) of links, "
                    f"but it showed {steps}. Its loop may have a fixed least length, stop early, or make some links "
                    "without a softmax. Leave that count out of --iters, or name the links with routelens.mark(c)"
                )


def _unseen_sums(count: int) -> str:
    return f"no links are seen in {count} of its sums, as with a first step such as votes.mean(1)"


_DIALS: WeakKeyDictionary[nn.Module, IterationControl] = WeakKeyDictionary()


def dial_of(model: nn.Module, images: Tensor) -> IterationControl:
    """An attribute counts iterations if raising it by one adds one step to some layer."""
    if model in _DIALS:
        return _DIALS[model]
    given = model.iters_attr if isinstance(model, Adapted) else None
    before, dial = _steps(model, images, {}), IterationControl()
    for holder, value in (_named(model, given) if given else _likely(model)).items():
        try:
            after = _steps(model, images, {holder: value + 1})
        except Exception:  # it was a size, and the model cannot run with another
            continue
        if moved := [name for name, steps in after.items() if steps == before.get(name, 0) + 1]:
            steps = after[moved[0]] - 1
            dial.extra[holder] = max(steps - value, 0)
            dial.unseen |= {name: max(value + 1 - after[name], 0) for name in moved}
    stuck = [name for name, steps in before.items() if steps > 1 and name not in dial.unseen]
    if stuck or not (dial.extra or own_layers(model)):
        whose = f"layer {stuck[0]!r}" if stuck else type(unwrapped(model)).__name__
        if given:
            raise InputError(f"the attribute {given!r} does not set the iteration count of {whose}")
        raise InputError(f"cannot set the iteration count of {whose}; if it has one, {HOW_TO_NAME}")
    if dial.extra and not given:
        log.info("Setting the iteration count through %s", ", ".join(".".join(filter(None, x)) for x in dial.extra))
    for name, unseen in dial.unseen.items():
        if unseen:
            log.warning(
                "In layer %r, %s. --iters counts every sum; without it, only the steps with links are counted",
                name,
                _unseen_sums(unseen),
            )
    return _DIALS.setdefault(model, dial)


def _steps(model: nn.Module, images: Tensor, values: dict[Holder, int]) -> dict[str, int]:
    with preserved(model), torch.no_grad(), _holding(model, values), capture(model, required=False) as trace:
        model(images.clone())
    return {name: layer.iterations for name, layer in trace.items() if name not in own_layers(model)}


def _likely(model: nn.Module) -> dict[Holder, int]:
    return {holder: value for holder, value in _whole_numbers(model).items() if LIKELY.search(holder[1])}


def _whole_numbers(model: nn.Module) -> dict[Holder, int]:
    modules = named_modules(model)
    return {(name, key): x for name, module in modules for key, x in vars(module).items() if _is_count(x)}


def _named(model: nn.Module, attribute: str) -> dict[Holder, int]:
    """In every module that has it. It may be a path, such as digits.iters or config.iters."""
    found = {}
    for name, module in named_modules(model):
        parent, key = _parent(module, attribute)
        if _is_count(value := getattr(parent, key, None)):
            found[id(parent)] = ((name, attribute), int(value))  # type: ignore[arg-type]
    if not found:
        raise unknown("whole-number attribute", attribute, {key for _, key in _whole_numbers(model)})
    return dict(found.values())


def _is_count(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _parent(root: Any, path: str) -> tuple[Any, str]:
    *parents, key = path.split(".")
    for name in parents:
        root = getattr(root, name, None)
    return root, key


@contextmanager
def _holding(model: nn.Module, values: dict[Holder, int]) -> Iterator[None]:
    modules = dict(named_modules(model))
    places = [_parent(modules[name], path) for name, path in values]
    before = [getattr(*place) for place in places]
    try:
        for place, value in zip(places, values.values(), strict=True):
            setattr(*place, value)
        yield
    finally:
        for place, value in zip(places, before, strict=True):
            setattr(*place, value)
