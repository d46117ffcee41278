"""Planted votes: routing problems that are made up with a known answer, so that no model need be trained.

Some outputs are present, and each has a pose. Every input belongs to one of them, and votes for it with that pose
plus noise. Its other votes are unrelated to the poses. Each task changes one thing.
"""

from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, Normal, StudentT
from torch.nn.functional import one_hot

from routelens.errors import InputError
from routelens.routing.weights import separate_draws


class Planted(NamedTuple):
    votes: Tensor
    parents: Tensor
    reference: Tensor


@dataclass(frozen=True)
class PlantedTask:
    """A routing problem with a known answer: each input's vote for its true parent is that parent's pose plus noise.

    - `inputs`, `outputs`, `dim`: the shape of one example's votes.
    - `shares`: one number for each output that is present, which sets its share of the inputs.
    - `noise`: the standard deviation of the noise. That of a pose is 1.
    - `scale`: multiplies every vote.
    - `heavy_tails`: draw the noise from Student's t with 2 degrees of freedom, so that there are outliers.
    - `output_spread`: each output's noise is multiplied by a factor between this and its inverse.
    - `axis_spread`: the same, for each axis of each output.
    - `lengths`: each vote is multiplied by one of these, chosen at random.
    - `wrong_length`: multiplies the votes for every output but the true parent.
    - `wrong_offset`: the share of those wrong votes' variance that all the wrong votes for one output have in common.
    - `clutter`: the chance that an input has no parent.
    """

    inputs: int = 24
    outputs: int = 6
    dim: int = 4
    shares: tuple[float, ...] = (1, 1, 1)
    noise: float = 0.3
    scale: float = 1.0
    heavy_tails: bool = False
    output_spread: float = 1.0
    axis_spread: float = 1.0
    lengths: tuple[float, ...] = (1,)
    wrong_length: float = 1.0
    wrong_offset: float = 0.0
    clutter: float = 0.0

    def __post_init__(self) -> None:
        for name in ("inputs", "outputs", "dim"):
            if not isinstance(getattr(self, name), Integral) or getattr(self, name) < 1:
                raise InputError(f"{name} must be a whole number of at least 1, not {getattr(self, name)!r}")
        for name in ("shares", "noise", "scale", "output_spread", "axis_spread", "lengths", "wrong_length"):
            values = np.ravel(getattr(self, name))
            if not (values.size and ((values > 0) & np.isfinite(values)).all()):
                raise InputError(f"{name} must be above 0, not {getattr(self, name)}")
        for name in ("wrong_offset", "clutter"):
            if not 0 <= getattr(self, name) < 1:
                raise InputError(f"{name} must be at least 0 and below 1, not {getattr(self, name)}")
        if len(self.shares) > self.outputs:
            raise InputError(f"shares is for {len(self.shares)} present outputs, but there are only {self.outputs}")

    def draw(self, examples: int, seed: int = 0) -> Planted:
        """Draw some examples. The same `seed` gives the same ones.

        Returns a named tuple of:

        - `votes`: `[examples, inputs, outputs, dim]`.
        - `parents`: `[examples, inputs]`, the number of each input's true parent, or -1 if it has none.
        - `reference`: `[examples, inputs, outputs]`, the probability of each parent for one who knows the true poses.
        """
        with torch.device("cpu"), separate_draws(seed):
            order = torch.rand(examples, self.outputs).argsort(-1)
            prior = torch.tensor([*self.shares, *[0] * (self.outputs - len(self.shares))]).float()[order]
            parents = torch.multinomial(prior, self.inputs, replacement=True)
            has_parent = torch.rand(parents.shape) >= self.clutter
            is_true = one_hot(parents, self.outputs).bool() & has_parent.unsqueeze(-1)
            true, wrong = self._distributions(examples)
            votes = torch.where(is_true.unsqueeze(-1), self._sample(true), self._sample(wrong))
            log_ratios = self._log_density(true, votes) - self._log_density(wrong, votes)
        reference = (log_ratios + prior.log().unsqueeze(1)).softmax(-1)
        return Planted(self.scale * votes, parents.where(has_parent, -1), reference)

    def _distributions(self, examples: int) -> tuple[Distribution, Distribution]:
        """Of true votes and of wrong ones. Unless the task says otherwise, both have the same overall variance."""
        shape = (examples, 1, self.outputs, self.dim)
        poses, offsets = torch.randn(shape), torch.randn(shape)
        factors = self.output_spread ** (2 * torch.rand(*shape[:-1], 1) - 1)
        noise = self.noise * factors * self.axis_spread ** (2 * torch.rand(shape) - 1)
        spread = self.wrong_length * (1 + self.noise**2) ** 0.5
        return (
            StudentT(2.0, poses, noise) if self.heavy_tails else Normal(poses, noise),
            Normal(spread * self.wrong_offset**0.5 * offsets, spread * (1 - self.wrong_offset) ** 0.5),
        )

    def _sample(self, distribution: Distribution) -> Tensor:
        examples, _, outputs, dim = distribution.batch_shape
        votes = distribution.expand((examples, self.inputs, outputs, dim)).sample()
        return votes * torch.tensor(self.lengths)[torch.randint(len(self.lengths), (*votes.shape[:-1], 1))]

    def _log_density(self, distribution: Distribution, votes: Tensor) -> Tensor:
        lengths = torch.tensor(self.lengths).view(-1, 1, 1, 1, 1)
        return (distribution.log_prob(votes / lengths) - lengths.log()).sum(-1).logsumexp(0)


TASKS = {
    "gaussian": PlantedTask(),
    "noisy": PlantedTask(noise=0.7),
    "short-votes": PlantedTask(scale=0.1),
    "long-votes": PlantedTask(scale=10.0),
    "wide": PlantedTask(inputs=64, outputs=10, dim=16, shares=(1,) * 5, noise=1.0),
    "all-present": PlantedTask(shares=(1,) * 6),
    "unequal-groups": PlantedTask(shares=(9, 2, 1)),
    "clutter": PlantedTask(clutter=0.5),
    "heavy-tails": PlantedTask(heavy_tails=True),
    "unequal-spreads": PlantedTask(output_spread=4.0),
    "stretched": PlantedTask(axis_spread=10.0),
    "direction-only": PlantedTask(lengths=(0.25, 0.5, 1, 2, 4)),
    "short-wrong-votes": PlantedTask(noise=1.0, wrong_length=0.3),
    "biased-wrong-votes": PlantedTask(wrong_offset=0.5),
}
