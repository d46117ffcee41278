"""Running someone's model at another iteration count, through the attribute that holds it."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from numbers import Integral
from typing import TYPE_CHECKING, Any

from torch import nn

from routelens.capture.trace import Trace
from routelens.capture.wrappers import Adapted
from routelens.errors import InputError, unknown
from routelens.models.wrapping import named_modules

if TYPE_CHECKING:
    from routelens.capture.live import LiveModel

log = logging.getLogger("routelens")
LIKELY = re.compile(r"iter|rout|round|step|^r$", re.IGNORECASE)
HOW_TO_NAME = "name the attribute that holds it with --iters-attr NAME, or routelens.adapt(model, iters_attr=NAME)"


@dataclass(frozen=True, eq=False)
class Attribute:
    """A whole number in a module, or in an object or dict of options that the module holds."""

    path: str
    owner: dict[str, Any]  # the dict itself, or the object's `vars`
    key: str

    @contextmanager
    def holding(self, value: int) -> Iterator[None]:
        before, self.owner[self.key] = self.owner[self.key], value
        try:
            yield
        finally:
            self.owner[self.key] = before


@dataclass
class IterationControl:
    """The attributes that set a model's iteration counts, and the layers that follow them."""

    # How many more steps are made than the attribute says: some count the updates between the sums.
    offsets: dict[Attribute, int] = field(default_factory=dict)
    layers: set[str] = field(default_factory=set)

    @classmethod
    def find(cls, model: LiveModel) -> IterationControl:
        """Find the attributes by trial: one holds an iteration count if raising it by one adds a step to a layer."""

        def steps() -> dict[str, int]:
            trace = model.run(model.sample).trace
            return {name: layer.iterations for name, layer in trace.items() if name not in model.own_layers}

        named = model.module.iters_attr if isinstance(model.module, Adapted) else None
        control, before = cls(), steps()
        for attribute in _candidates(model.module, named):
            value = attribute.owner[attribute.key] + 1
            try:
                with attribute.holding(value):
                    after = steps()
            except Exception:  # it was a size, and the model cannot run with another
                continue
            # A layer may show nothing at a count of 1, where its only sum is a plain mean.
            if moved := [name for name, count in after.items() if count == before.get(name, min(count - 1, 1)) + 1]:
                control.offsets[attribute] = after[moved[0]] - value
                control.layers.update(moved)
        if named and not control.layers:
            raise InputError(f"the attribute {named!r} does not set the iteration count of any routed layer")
        if control.offsets and not named:
            log.info("Setting the iteration count through %s", ", ".join(each.path for each in control.offsets))
        return control

    def settings(self, count: int) -> list[Any]:
        """The context managers that hold the model at `count`."""
        return [attribute.holding(count - offset) for attribute, offset in self.offsets.items()]

    def verify(self, trace: Trace, count: int) -> None:
        for name in self.layers:
            if (steps := trace[name].iterations if name in trace else 0) != count:
                raise InputError(
                    f"at an iteration count of {count}, layer {name!r} should show {count} step(s) of links, "
                    f"but it showed {steps}. Its loop may have a minimum length, or stop early. "
                    "Leave that count out of --iters, or name the links with routelens.mark(c)"
                )


def _candidates(model: nn.Module, named: str | None) -> list[Attribute]:
    """The attributes with a likely name, or those whose path ends in `named`, such as iters or config.iters."""
    every = list(_whole_numbers(model))
    if named:
        chosen = [each for each in every if f".{each.path}".endswith(f".{named}")]
        if not chosen:
            raise unknown("whole-number attribute", named, {each.key for each in every})
    else:
        chosen = [each for each in every if LIKELY.search(each.key)]
    return list({(id(each.owner), each.key): each for each in chosen}.values())  # layers may share their options


def _whole_numbers(model: nn.Module) -> Iterator[Attribute]:
    def within(path: str, owner: dict[str, Any], depth: int) -> Iterator[Attribute]:
        for key, value in owner.items():
            if not isinstance(key, str):
                continue
            if isinstance(value, Integral) and not isinstance(value, bool):
                yield Attribute(f"{path}.{key}".lstrip("."), owner, key)
            elif depth and not callable(value):
                inner = value if isinstance(value, dict) else getattr(value, "__dict__", {})
                yield from within(f"{path}.{key}", inner, depth - 1)

    for name, module in named_modules(model):
        yield from within(name, vars(module), 2)
