"""Leave-one-out routing: a link is the probability of a parent, judged by what the other inputs say of that parent.

The iterations are belief propagation between inputs and outputs. docs/leave-one-out.md has the model and equations.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from routelens.errors import InputError
from routelens.routing.likelihood import (
    LARGEST_LOG_RATIO,
    Candidates,
    MeanFit,
    StandardVotes,
    candidate_ratios,
    choose_candidates,
    errors_of,
    fit_means,
    standardised,
)
from routelens.routing.router import Children, Parents, Router, register_router

DAMPING = 0.3  # the share of its last logit that a link keeps
EXTRA_MEMBERS = 8  # Added to every output's count of inputs, so that only large differences of size matter.
NOISE_RANGE = (1e-4, 0.99)
FLOOR = 1e-20  # of a probability whose logarithm is taken


@dataclass
class Beliefs:
    """What the iterations of one call share. Each step updates it in place."""

    given: StandardVotes
    noise: Tensor  # v, [..., 1, 1]
    means: MeanFit | None = None
    candidates: Candidates | None = None
    ratios: Tensor | None = None


@register_router("leave-one-out")
class LeaveOneOut(Router):
    noise_shift: Tensor | float | None = None  # logit(v) − ln(dim² / 48). If None, each example's v is estimated.
    join_logit: Tensor | float = 2.0  # the log odds of joining an output that is present, against having no parent
    presence_logit: Tensor | float = -1.25  # the log odds that an output is present, before any vote is seen
    gain: Tensor | float = 1.0  # of the activation's logit
    bias: Tensor | float = 0.0

    bounded_length = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not (
                value is None or isinstance(value, Tensor) or (isinstance(value, int | float) and abs(value) <= 20)
            ):
                raise InputError(f"{name} must be a number from -20 to 20, not {value!r}")

    @staticmethod
    def learned(outputs: int) -> dict[str, Tensor]:
        initial = {"noise_shift": 0.0, "join_logit": 0.0, "presence_logit": 0.0, "gain": 1.0, "bias": 0.0}
        return {name: torch.tensor(value) for name, value in initial.items()}

    def start(self, children: Children) -> Parents:
        given = standardised(children)
        # Votes of more dimensions can be told apart under more noise, so more is expected of them.
        logit = torch.full_like(given.scale, math.log(given.votes.shape[-1] ** 2 / 48))
        noise = (logit if self.noise_shift is None else logit + self.noise_shift).sigmoid()
        beliefs: Any = Beliefs(given, noise.clamp(*NOISE_RANGE))
        return Parents(torch.zeros_like(given.votes[..., 0, :]), memory=beliefs)

    def links(self, logits: Tensor) -> Tensor:
        """Having no parent has the logit 0, and takes what a row lacks of 1."""
        odds = logits.exp()  # `score` caps the logits, so this cannot overflow
        return odds / (1 + odds.sum(-1, keepdim=True))

    def combine(self, children: Children, links: Tensor, previous: Parents | None) -> Parents:
        """An output's evidence is the sum of its inputs' log likelihood ratios, each weighted by its link."""
        assert previous is not None
        beliefs: Any = previous.memory
        beliefs.means = means = fit_means(beliefs.given, links, beliefs.noise)
        evidence = (means.shares * means.log_ratios).sum(-1)
        # The evidence of a thousand inputs would saturate any loss, so large values are compressed.
        return Parents(means.poses * beliefs.given.scale, self.gain * 4 * (evidence / 4).asinh() + self.bias, beliefs)

    def score(self, children: Children, parents: Parents, logits: Tensor) -> Tensor:
        beliefs: Any = parents.memory
        given, means, first = beliefs.given, beliefs.means, beliefs.candidates is None
        outputs, _, dim = given.votes.shape[-3:]
        estimating = self.noise_shift is None
        if changed := first or beliefs.candidates.owners is not None:
            # The first links are all equal, so agreement ranks the votes until the links can.
            beliefs.candidates = choose_candidates(given, means.agreement * given.weights if first else means.shares)
        if changed or estimating:
            beliefs.ratios = candidate_ratios(beliefs.candidates, means, beliefs.noise)
        (owners, is_other, _, _), ratios = beliefs.candidates, beliefs.ratios

        # From input to output: the odds that the input would join, given its other outputs.
        total = given.weights.sum(-1, keepdim=True)
        log_join = self.join_logit + ((means.others + EXTRA_MEMBERS) / (total / outputs + EXTRA_MEMBERS)).log()
        rivals = (1 - torch.eye(outputs, dtype=logits.dtype, device=logits.device)) @ logits.mT.exp()
        log_free = log_join - rivals.log1p() + given.weights.log()

        # For each output: which candidate is its pose, or else whether it is absent.
        free = log_free.exp()
        odds = 1 + ratios * free.unsqueeze(-2)
        # The mean was fitted to the votes that judge it, and pays 1 for each of its dimensions.
        log_owners = log_free if owners is None else pad(log_free.gather(-1, owners), (0, 1), value=-dim)
        log_posterior, absent = _posterior(self.presence_logit - total.log() + log_owners + odds.log().sum(-1))

        # From output to input. Dividing by the input's own odds leaves its vote out of the posterior.
        left_out = log_posterior.exp().unsqueeze(-1) * is_other / odds
        joining = left_out * ratios
        owning = (log_posterior - log_owners).clamp_max(LARGEST_LOG_RATIO).exp()
        joins, outside = joining.sum(-2), left_out.sum(-2) + absent
        inside = joins + owning if owners is None else joins.scatter_add(-1, owners, owning[..., :-1])
        found = (log_join + (inside + FLOOR).log() - (outside + FLOOR).log()).clamp_max(LARGEST_LOG_RATIO).mT

        if estimating:
            # The mean error over the pairs of votes that share a parent. The last estimate counts as one more pair.
            errors = (joining * errors_of(beliefs.candidates, means)).sum(-2)
            error, count = ((each * free).sum((-2, -1), keepdim=True) for each in (errors, joins))
            beliefs.noise = ((beliefs.noise + error) / (1 + count)).clamp(*NOISE_RANGE)
        return found if first else torch.lerp(found, logits, DAMPING)


def _posterior(log_odds: Tensor) -> tuple[Tensor, Tensor]:
    """From each candidate's log odds against absence: its log probability, and the probability of absence."""
    largest = log_odds.detach().amax(-1, keepdim=True).clamp_min(0)
    shifted, absent = log_odds - largest, (-largest).exp()
    total = shifted.exp().sum(-1, keepdim=True) + absent
    return shifted - total.log(), absent / total
