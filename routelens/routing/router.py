"""What a router is, and the register of routers by name."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import ClassVar, NamedTuple, TypeVar

from torch import Tensor

from routelens.errors import InputError, unknown
from routelens.kernels.switch import untraced
from routelens.routing.maths import softmax, squash
from routelens.routing.votes import Votes


class Children(NamedTuple):
    """The input capsules, as a router sees them."""

    votes: Votes  # [..., inputs, outputs, dim]
    activations: Tensor  # [..., inputs]

    @property
    def poses(self) -> Tensor:
        """[..., inputs, input_dim]: what the votes were made from."""
        if self.votes.input_poses is None:
            raise InputError("this router reads the inputs' poses: give poses=, or use it in a capsule layer")
        return self.votes.input_poses().to(self.votes.dtype)


class Parents(NamedTuple):
    """The output capsules after one weighted sum."""

    poses: Tensor  # [..., outputs, dim]
    logits: Tensor | None = None  # [..., outputs]; set where activation is σ(logit), not the pose's length
    memory: Tensor | None = None  # whatever else the router's next `score` needs

    def __repr__(self) -> str:
        return f"Parents(poses={list(self.poses.shape)})"


@dataclass
class Router:
    """The rules that the routing loop applies. A subclass's fields are its options.

    Only `score` must be written. The other rules default to those of dynamic routing.
    """

    # The output's length is its activation, from 0 to 1. If not, class scores are taken as logits.
    bounded_length: ClassVar[bool] = True
    # Dense layers divide each vote matrix by its Frobenius norm.
    unit_weights: ClassVar[bool] = False
    # Training clips the gradient's norm at this value unless told otherwise.
    gradient_clip: ClassVar[float] = 0.0
    # Training lets no gradient flow through the links unless told otherwise.
    trains_detached: ClassVar[bool] = False
    # What `build` makes is of use before training, so the router may run in `route` or in a model that lacks it.
    works_untrained: ClassVar[bool] = False

    def build(self, inputs: int, input_dim: int, outputs: int, dim: int) -> None:
        """Set modules, parameters and tensors as attributes. They are trained and saved with the layer.

        `inputs` counts the types of input. It is 1 in a convolutional layer, where all types share their weights.
        """

    @staticmethod
    def learned(outputs: int) -> dict[str, Tensor]:
        """The options that a layer learns, with their initial values."""
        return {}

    def prepare(self, children: Children) -> Children:
        """Change the votes once, before any sum."""
        return children

    def start(self, children: Children) -> Parents | None:
        """The outputs before the first sum, if the router has any."""
        return None

    def first_logits(self, children: Children, start: Parents | None) -> Tensor:
        return children.votes.filled(0.0)

    def links(self, logits: Tensor) -> Tensor:
        return softmax(logits)

    def combine(self, children: Children, links: Tensor, previous: Parents | None) -> Parents:
        """The weighted sum and the output rule."""
        return Parents(squash(children.votes.weighted_sum(links)))

    def score(self, children: Children, parents: Parents, logits: Tensor) -> Tensor:
        """The next logits [..., inputs, outputs], from the outputs and the logits so far."""
        raise NotImplementedError(f"{type(self).__name__} must define score()")

    def settled(self, parents: Parents) -> bool:
        """Whether further iterations would change nothing, so that the loop may stop."""
        return False


ROUTERS: dict[str, type[Router]] = {}
BASELINES = ("uniform", "random")

R = TypeVar("R", bound=type[Router])


def is_built_in(name: str) -> bool:
    return name in BASELINES or (name in ROUTERS and ROUTERS[name].__module__.startswith("routelens."))


def register_router(name: str) -> Callable[[R], R]:
    """Class decorator: make a `Router` subclass a dataclass, and usable by `name` everywhere."""

    def register(router: R) -> R:
        if is_built_in(name):
            raise InputError(f"{name!r} is the name of a built-in router; choose another")
        ROUTERS[name] = dataclass(router)
        return router

    return register


def find_router(name: str) -> type[Router]:
    if name not in ROUTERS:
        advice = "a router of your own needs --plugin FILE.py"
        raise InputError(f"{unknown('router', name, [*ROUTERS, *BASELINES])} ({advice})")
    return ROUTERS[name]


@untraced
def option_names(router: type[Router]) -> list[str]:
    return [field.name for field in fields(router)]
