"""How a layer routes: which router, for how long, and what is done to its links."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import MISSING, Field, dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from routelens.errors import InputError, unknown
from routelens.iterations import MAX_ITERATIONS, either_spelling
from routelens.routing.router import BASELINES, ROUTERS, Router, find_router, is_built_in, option_names
from routelens.routing.weights import separate_draws

LinkEdit = Callable[[Tensor, int], Tensor]


def _short(value: Any) -> str:
    """As `repr`, but with a tensor's shape in place of its values."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{name!r}: {_short(each)}" for name, each in value.items()) + "}"
    return f"Tensor{list(value.shape)}" if isinstance(value, Tensor) else getattr(value, "__name__", repr(value))


@dataclass(frozen=True, init=False, repr=False)
class Routing:
    """How a layer routes: with which router, for how many iterations, and what is done to its links.

    - `router`: the name of a routing algorithm. `"uniform"` and `"random"` mean dynamic routing with those `links`.
    - `iterations`, or `iters`: how many weighted sums of the votes are taken. The default is 3.
    - `links`: `"routed"`, or one of Paik et al.'s baselines that are never updated: `"uniform"` or `"random"`.
    - `link_scale`: the mean of a baseline's links. The default is 1 over the number of outputs.
    - `detach_links`: let no gradient flow through the links.
    - `edit`: a function `edit(links, step)` that returns the links to use at each iteration, counted from 0.
    - `options`: a dict of the router's own options.
    """

    router: str = "dynamic"
    iterations: int = 3
    links: str = "routed"
    link_scale: float | None = None
    detach_links: bool = False
    edit: LinkEdit | None = None
    options: Mapping[str, Any] = field(default_factory=dict)

    def __init__(
        self,
        router: str = "dynamic",
        iterations: int | None = None,
        links: str = "routed",
        link_scale: float | None = None,
        detach_links: bool = False,
        edit: LinkEdit | None = None,
        options: Mapping[str, Any] | None = None,
        *,
        iters: int | None = None,
    ) -> None:
        values = (router, either_spelling(iterations, iters, 3), links, link_scale, detach_links, edit, options or {})
        for name, value in zip(self.__match_args__, values, strict=True):
            object.__setattr__(self, name, value)
        self._check()

    def __repr__(self) -> str:
        rest = {name: getattr(self, name) for name in self.__match_args__[2:]}
        shown = [f"{name}={_short(value)}" for name, value in rest.items() if value != getattr(Routing, name, {})]
        return f"Routing({', '.join([repr(self.router), f'iterations={self.iterations}', *shown])})"

    @property
    def iters(self) -> int:
        """Another name for `iterations`."""
        return self.iterations

    def _check(self) -> None:
        if self.router in BASELINES:
            if self.links not in ("routed", self.router):
                raise InputError(f"the {self.router} router cannot have {self.links} links; give one or the other")
            object.__setattr__(self, "links", self.router)
            object.__setattr__(self, "router", "dynamic")
        if self.links not in ("routed", *BASELINES):
            raise unknown("kind of links", self.links, ("routed", *BASELINES))
        if not isinstance(self.iterations, Integral) or not 1 <= self.iterations <= MAX_ITERATIONS:
            raise InputError(f"iterations must be a whole number from 1 to {MAX_ITERATIONS}, not {self.iterations!r}")
        if self.link_scale is not None and not 0 <= self.link_scale < math.inf:
            raise InputError(f"link_scale must be at least 0, not {self.link_scale}")
        known = option_names(self.router_class)
        for name in self.options:
            if name not in known:
                raise unknown(f"option of the {self.router} router", name, known)
            default, value = getattr(self.router_class, name, None), self.options[name]
            if isinstance(default, bool) and not isinstance(value, bool):
                raise InputError(f"{name} must be true or false, not {value!r}")
            if isinstance(default, Real) and not isinstance(value, Real | Tensor):
                raise InputError(f"{name} must be a number, not {value!r}")
        if not torch.compiler.is_compiling():
            with nullcontext() if is_built_in(self.router) else separate_draws(seed=0):
                self.router_class(**self.options)  # lets the router check their values

    @property
    def router_class(self) -> type[Router]:
        """The `Router` subclass that is registered under the name `router`."""
        return find_router(self.router)

    def described(self) -> dict[str, Any]:
        """Keywords that rebuild this `Routing`. They state every option, so that a new default cannot change it."""
        with separate_draws():
            learned = self.router_class.learned(1)
            defaults = {each.name: _default(each) for each in fields(self.router_class) if each.init}
        stated = {name: value for name, value in defaults.items() if name not in learned and _is_plain(value)}
        plan = {each.name: getattr(self, each.name) for each in fields(self) if each.name != "edit"}
        return plan | {"options": stated | dict(self.options)}

    def changed(self, **changes: Any) -> Routing:
        """A copy with some fields changed. `router="uniform"` or `"random"` replaces only the links."""
        for name in changes:
            if name in (known := (*self.__match_args__, "iters")):
                continue
            if name in option_names(ROUTERS.get(changes.get("router", ""), self.router_class)):
                raise InputError(f"{name} is an option of the router; give it as options={{{name!r}: ...}}")
            raise unknown("routing setting", name, known)
        changes["iterations"] = either_spelling(changes.get("iterations"), changes.pop("iters", None), self.iterations)
        router = changes.get("router")
        if router in BASELINES:
            changes = {
                **changes,
                "router": self.router,
                "links": Routing(router, links=changes.get("links", router)).links,
            }
        elif router is not None:
            changes = {"links": "routed", **changes}
        kept = self.options if changes.get("router", self.router) == self.router else {}
        return replace(self, **{**changes, "options": {**kept, **changes.get("options", {})}})


def _default(option: Field[Any]) -> Any:
    return option.default if option.default_factory is MISSING else option.default_factory()


def _is_plain(value: Any) -> bool:
    """Whether a checkpoint can hold it. A default that is a function is part of the router's code."""
    if type(value) is dict:
        return _is_plain(list(value.items()))
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str, Tensor)
