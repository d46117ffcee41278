"""Dynamic routing with Sinkhorn's scaling in place of the softmax: every output gets an equal share of the inputs."""

from numbers import Integral

from torch import Tensor

from routelens.errors import InputError
from routelens.routing.router import Children, Parents, Router, register_router


@register_router("sinkhorn")
class Sinkhorn(Router):
    temperature: float = 1.0  # ε
    rounds: int = 5  # of scaling the rows and then the columns, in each iteration

    def __post_init__(self) -> None:
        if not self.temperature > 0:
            raise InputError(f"temperature must be above 0, not {self.temperature}")
        if not isinstance(self.rounds, Integral) or not 1 <= self.rounds <= 1000:
            raise InputError(f"rounds must be a whole number from 1 to 1000, not {self.rounds}")

    def score(self, children: Children, parents: Parents, logits: Tensor) -> Tensor:
        """The logits keep their scaling, so each iteration goes on from the last. The softmax scales the rows last."""
        logits = logits + children.votes.agreement(parents.poses / self.temperature)
        for _ in range(self.rounds):
            logits = logits.log_softmax(-1).log_softmax(-2)
        return logits
