"""The weights that a router owns. A router is made afresh for each call, so its layer keeps them for it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from routelens.devices import forked_generators
from routelens.errors import InputError
from routelens.routing.router import Router, find_router, option_names
from routelens.routing.votes import Votes


class LayerSizes(NamedTuple):
    """The arguments of `Router.build`."""

    inputs: int
    input_dim: int
    outputs: int
    dim: int


@contextmanager
def separate_draws(seed: int | None = None) -> Iterator[None]:
    """Draw from a stream that branches off torch's, or starts at `seed`, and leave torch's where it was."""
    with forked_generators([torch.get_default_device()]) as set_seed:
        set_seed(int(torch.randint(2**62, (), device="cpu")) if seed is None else seed)
        yield


class RouterWeights(nn.Module):
    """All that one layer's router learns: its `learned` options, what `build` makes, and weights set as attributes.

    An option that `options` sets is held fixed, not learned.
    """

    def __init__(self, router: str, options: Mapping[str, Any], sizes: LayerSizes) -> None:
        super().__init__()
        kind = find_router(router)
        with separate_draws():
            learned = {name: value for name, value in kind.learned(sizes.outputs).items() if name not in options}
            template = kind(**options)
            before = _attributes(template)
            template.build(*sizes)
        after = _attributes(template)
        built = {name: value for name, value in after.items() if name not in before or before[name] is not value}
        # Weights in the class's body are copied, so that each layer trains its own.
        declared = deepcopy({k: v for k, v in after.items() if _holds_weights(v) and k not in {*built, *options}})
        self._router, self._options, self._declared = router, list(learned), list(declared)
        self._built, self._sizes = list(built), sizes
        self._constants: dict[str, Any] = {}
        for name, value in learned.items():
            self._keep(name, nn.Parameter(value))
        for name, value in (declared | built).items():
            self._keep(name, value)

    def router(self, name: str, options: Mapping[str, Any], computed: Mapping[str, Tensor], votes: Votes) -> Router:
        """The router `name`, with these weights. One put in after training takes only the options that it knows."""
        kind = find_router(name)
        own = name == self._router
        values = {**{option: getattr(self, option) for option in self._options}, **computed}
        given = {option: value for option, value in options.items() if value is not None or option not in values}
        known = option_names(kind)
        # A router that makes weights as it starts would use up random numbers on every call.
        with separate_draws() if own and self._declared else nullcontext():
            router = kind(**{**{option: value for option, value in values.items() if option in known}, **given})
        if not own:
            require_no_training(name, f"this model was not trained with it: train one with --router {name}")
            return untrained(router, votes, self._sizes)
        for each in self._declared + self._built:
            setattr(router, each, self._constants[each] if each in self._constants else getattr(self, each))
        return router

    def _keep(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Module | Tensor) and hasattr(self, name) and name not in self._options:
            raise InputError(f"the {self._router} router cannot call a weight {name!r}: torch.nn.Module uses that name")
        if isinstance(value, nn.Module | nn.Parameter):
            setattr(self, name, value)
        elif _holds_weights(value):
            raise InputError(
                f"the {self._router} router's {name!r} would not be trained or saved: make it in build(), "
                "as an nn.Parameter or an nn.Module (nn.ModuleList and nn.ParameterDict hold several)"
            )
        elif isinstance(value, Tensor):
            self.register_buffer(name, value)
        else:
            self._constants[name] = value

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        # Early checkpoints lack the weights that a router sets as attributes. Those were never trained.
        own = {key: value for key, value in self.state_dict(prefix=prefix).items() if self._is_declared(key, prefix)}
        if not own.keys() & state_dict.keys():
            state_dict.update(own)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _is_declared(self, key: str, prefix: str) -> bool:
        return key.removeprefix(prefix).partition(".")[0] in self._declared


def _attributes(router: Router) -> dict[str, Any]:
    """Its classes' attributes and its own, without running any property."""
    spaces = [vars(each) for each in (*reversed(type(router).__mro__), router)]
    return {name: value for space in spaces for name, value in space.items() if not name.startswith("__")}


def _holds_weights(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_holds_weights, value.values() if isinstance(value, dict) else value))
    return isinstance(value, nn.Module) or (isinstance(value, Tensor) and value.requires_grad)


def needs_training(router: str) -> bool:
    kind = find_router(router)
    return kind.build is not Router.build and not kind.works_untrained


def require_no_training(router: str, advice: str) -> None:
    if needs_training(router):
        raise InputError(f"the {router} router has weights of its own, and {advice}")


def untrained(router: Router, votes: Votes, sizes: LayerSizes) -> Router:
    """`router` with the weights that its `build` starts from. They are the same on every call."""
    if type(router).build is Router.build:
        return router
    before = dict(vars(router))
    with separate_draws(seed=0):
        router.build(*sizes)
    for name, value in list(vars(router).items()):
        if value is before.get(name):
            continue
        if isinstance(value, nn.Module):
            value.to(votes.given.device, votes.dtype).requires_grad_(False).eval()
        elif isinstance(value, Tensor):
            dtype = votes.dtype if value.is_floating_point() else value.dtype
            setattr(router, name, value.detach().to(votes.given.device, dtype))
    return router


def refuse_late_weights(router: Router, before: Mapping[str, Any]) -> None:
    """A weight that is made while routing is lost with the router, at the end of the call."""
    for name, value in vars(router).items():
        if isinstance(value, nn.Module | nn.Parameter) and value is not before.get(name):
            raise InputError(
                f"{type(router).__name__} makes {name!r} while it routes, so it would not be trained or saved; "
                "make it in build()"
            )


def refuse_outside_weights(loss: Tensor, model: nn.Module) -> None:
    """A weight that the loss depends on but the model lacks, such as a router's global one, would never be trained."""
    seen: set[Any] = set()
    waiting = [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [each for each, _ in node.next_functions]
    used = {node.variable for node in seen if isinstance(getattr(node, "variable", None), nn.Parameter)}
    if used - set(model.parameters()):
        raise InputError(
            "the router uses a weight that is not its own, which would not be trained or saved; make it in build()"
        )
