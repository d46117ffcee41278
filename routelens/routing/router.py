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
    """The input capsules, as a router sees them.

    - `votes`: their votes. `votes.tensor` is `[..., inputs, outputs, dim]`. The methods `weighted_sum`, `agreement`,
      `distances`, `lengths` and `scaled` are faster than the same arithmetic on that tensor.
    - `activations`: `[..., inputs]`, how strongly each is present.
    """

    votes: Votes
    activations: Tensor

    @property
    def poses(self) -> Tensor:
        """The inputs' own poses, from which the votes were made, `[..., inputs, input_dim]`."""
        if self.votes.input_poses is None:
            raise InputError("this router reads the inputs' poses: give poses=, or use it in a capsule layer")
        return self.votes.input_poses().to(self.votes.dtype)


class Parents(NamedTuple):
    """The output capsules after one weighted sum.

    - `poses`: `[..., outputs, dim]`.
    - `logits`: `[..., outputs]`, if an output's activation is the sigmoid of a logit and not the length of its pose.
    - `memory`: anything else that the router's next `score` needs.
    """

    poses: Tensor
    logits: Tensor | None = None
    memory: Tensor | None = None

    def __repr__(self) -> str:
        return f"Parents(poses={list(self.poses.shape)})"


@dataclass
class Router:
    """The base class of routing algorithms. Subclass it, write `score`, and give it a name with `register_router`.

    The routing loop calls `prepare`, `start` and `first_logits` once, and then `links`, `combine`, `settled` and
    `score` in turn. All but `score` default to the steps of dynamic routing. A subclass's fields are its options.

    These class attributes tell layers and training how to treat the router:

    - `bounded_length`: an output's length is its activation, from 0 to 1. If not, class scores are taken as logits.
    - `unit_weights`: dense layers divide each vote matrix by its Frobenius norm.
    - `gradient_clip`: by default, training clips the gradient's norm at this value. 0 means no limit.
    - `trains_detached`: by default, training lets no gradient flow through the links.
    - `works_untrained`: the weights that `build` makes are useful before training, so `route` may run the router, and
      so may a model that was trained with another.
    """

    bounded_length: ClassVar[bool] = True
    unit_weights: ClassVar[bool] = False
    gradient_clip: ClassVar[float] = 0.0
    trains_detached: ClassVar[bool] = False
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
        """Change the votes or activations once, before any sum. The default changes nothing."""
        return children

    def start(self, children: Children) -> Parents | None:
        """The outputs before the first sum, if the router has any."""
        return None

    def first_logits(self, children: Children, start: Parents | None) -> Tensor:
        """The logits of the first iteration, `[..., inputs, outputs]`. The default is zeros."""
        return children.votes.filled(0.0)

    def links(self, logits: Tensor) -> Tensor:
        """Turn logits into links of the same shape. The default is the softmax over outputs."""
        return softmax(logits)

    def combine(self, children: Children, links: Tensor, previous: Parents | None) -> Parents:
        """Make the outputs from the votes and links. The default is the squashed weighted sum."""
        return Parents(squash(children.votes.weighted_sum(links)))

    def score(self, children: Children, parents: Parents, logits: Tensor) -> Tensor:
        """The next logits, `[..., inputs, outputs]`, from the outputs and the logits so far."""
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
    """A class decorator that lets `route`, layers and commands use a `Router` subclass by `name`.

    It makes the class a dataclass, whose fields are the router's options.
    """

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
