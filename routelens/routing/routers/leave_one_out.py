"""Leave-one-out routing: a vote is compared with the output that the other inputs make."""

import torch
from torch import Tensor

from routelens.routing.maths import TINY
from routelens.routing.router import Children, Parents, Router, register_router


@register_router("leave-one-out")
class LeaveOneOut(Router):
    noise_logit: Tensor | float = -2.5  # the share of the votes' variance that is noise, as a logit
    orphan_logit: Tensor | float = 0.0  # the score of having no parent
    evidence_gain: Tensor | float = 0.3
    evidence_bias: Tensor | float = -2.0

    bounded_length = False

    @staticmethod
    def learned(outputs: int) -> dict[str, Tensor]:
        values = {"noise_logit": -1.0, "orphan_logit": 0.0, "evidence_gain": 0.3}
        return {k: torch.tensor(v) for k, v in values.items()} | {"evidence_bias": torch.full((outputs,), -2.0)}

    def links(self, logits: Tensor) -> Tensor:
        return torch.nn.functional.pad(logits, (0, 1)).softmax(-1)[..., :-1]

    def combine(self, children: Children, links: Tensor, previous: Parents | None) -> Parents:
        votes, dim = children.votes, children.votes.shape[-1]
        squares = votes.lengths().square()
        spread = squares.mean((-2, -1), keepdim=True) / dim + TINY
        noise = torch.as_tensor(self.noise_logit).sigmoid()
        sums, counts = votes.weighted_sum(links), links.sum(-2, keepdim=True)
        others = (counts - links).clamp_min(0)
        shrink = 1 / (noise / (1 - noise) + others)
        own = 1 + shrink * links
        errors = own**2 * squares - 2 * own * shrink * votes.agreement(sums)
        errors = errors + shrink**2 * sums.square().sum(-1).unsqueeze(-2)
        variance = noise * (1 + shrink)
        log_ratio = (squares - errors / variance) / (2 * spread) - dim / 2 * variance.log()
        evidence = (links * log_ratio).sum(-2)
        poses = sums / (noise / (1 - noise) + counts.mT)
        logits = log_ratio + (others + 0.5).log() - self.orphan_logit
        return Parents(poses, self.evidence_gain * evidence + self.evidence_bias, logits)

    def score(self, children: Children, parents: Parents, logits: Tensor) -> Tensor:
        assert parents.memory is not None
        return parents.memory
