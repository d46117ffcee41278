"""Likelihood ratios of votes, for leave-one-out routing.

Votes are scaled to a mean square of 1. A vote for the true parent is that parent's pose plus noise of variance v,
and any other vote is a standard normal draw. Here outputs come before inputs, so that the long axis is last.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from routelens.routing.maths import TINY
from routelens.routing.router import Children

MOST_CANDIDATES = 32  # With this limit on an output's candidate poses, the cost is linear in the inputs.
LARGEST_LOG_RATIO = 30.0  # Within it, products of ratios and their gradients fit in float32.


class StandardVotes(NamedTuple):
    votes: Tensor  # [..., outputs, inputs, dim]
    squares: Tensor  # [..., outputs, inputs]: their squared lengths
    weights: Tensor  # [..., 1, inputs]: each activation, as a share of the example's largest
    scale: Tensor  # [..., 1, 1]: what the votes were divided by


class MeanFit(NamedTuple):
    """The pose that the links give each output, and each vote against the pose that the other votes give it."""

    poses: Tensor  # [..., outputs, dim]
    shares: Tensor  # [..., outputs, inputs], like the rest: links times weights
    others: Tensor  # the sum of the other inputs' shares
    agreement: Tensor  # the vote's dot product with the weighted sum of the others
    errors: Tensor  # the noise variance that the vote's distance suggests
    log_ratios: Tensor  # the vote's log likelihood under that pose, less that by chance


class Candidates(NamedTuple):
    """Each vote against some poses that each output may have."""

    owners: Tensor  # [..., outputs, candidates]: whose votes the poses are. The mean, if it follows them, has no owner.
    is_other: Tensor  # [..., outputs, candidates, inputs], like the rest: 0 for a candidate's owner, else 1
    ratios: Tensor  # 0 for the owner
    errors: Tensor | None


def standardised(children: Children) -> StandardVotes:
    activations = children.activations + TINY
    weights = (activations / activations.amax(-1, keepdim=True)).unsqueeze(-2)
    votes = children.votes.tensor.transpose(-3, -2).contiguous()
    squares = votes.square().sum(-1)
    mean_square = (squares * weights).mean((-2, -1), keepdim=True) / weights.mean(-1, keepdim=True)
    variance = mean_square / votes.shape[-1] + TINY**2
    scale = variance.sqrt()
    return StandardVotes(votes / scale.unsqueeze(-1), squares / variance, weights, scale)


def fit_means(given: StandardVotes, links: Tensor, v: Tensor) -> MeanFit:
    """The others' sums are the whole sums less one term, so distances from them expand into dot products."""
    shares, dim = links.mT * given.weights, given.votes.shape[-1]
    counts, sums = shares.sum(-1, keepdim=True), (shares.unsqueeze(-1) * given.votes).sum(-2)
    with_all = (given.votes * sums.unsqueeze(-2)).sum(-1)
    agreement = with_all - shares * given.squares
    others, others_square = counts - shares, sums.square().sum(-1, keepdim=True) - shares * (with_all + agreement)
    shrink = 1 / (v / (1 - v) + others)
    errors = (given.squares - shrink * (2 * agreement - shrink * others_square)) / (1 + shrink)
    log_ratios = (given.squares - errors / v - dim * (v * (1 + shrink)).log()) / 2
    return MeanFit(sums / (v / (1 - v) + counts), shares, others, agreement, errors / dim, log_ratios)


def fit_candidates(given: StandardVotes, means: MeanFit, rank: Tensor, v: Tensor, with_errors: bool) -> Candidates:
    """Every vote is a candidate. If there are too many, those of highest `rank` are, and so is the mean."""
    inputs, dim = given.votes.shape[-2:]
    numbers = torch.arange(inputs, device=rank.device)
    owners, poses, pose_squares = numbers.expand_as(rank), given.votes, given.squares
    if inputs > MOST_CANDIDATES:
        owners = rank.topk(MOST_CANDIDATES).indices
        # take_along_dim would fix the batch size of an exported model.
        poses = poses.gather(-2, owners.unsqueeze(-1).expand(*owners.shape, dim))
        pose_squares = pose_squares.gather(-1, owners)
    # Two votes for one pose have the correlation 1 − v.
    products, squares = poses @ given.votes.mT, pose_squares.unsqueeze(-1) / 2 + given.squares.unsqueeze(-2) / 2
    correlation, unexplained = (1 - v).unsqueeze(-1), (v * (2 - v)).unsqueeze(-1)
    log_ratios = (products - correlation * squares) * (correlation / unexplained) - dim / 2 * unexplained.log()
    errors = (squares - products) / dim if with_errors else None
    rows = numbers
    if inputs > MOST_CANDIDATES:
        rows = pad(owners, (0, 1), value=-1)
        log_ratios = torch.cat([log_ratios, means.log_ratios.unsqueeze(-2)], -2)
        errors = None if errors is None else torch.cat([errors, means.errors.unsqueeze(-2)], -2)
    is_other = (rows.unsqueeze(-1) != numbers).to(log_ratios.dtype)
    ratios = log_ratios.clamp(-LARGEST_LOG_RATIO, LARGEST_LOG_RATIO).exp() * is_other
    return Candidates(owners, is_other, ratios, errors)
