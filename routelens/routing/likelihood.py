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
    """Some poses that each output may have: the votes of their owners, and then the mean if not every vote is one."""

    owners: Tensor | None  # [..., outputs, owners]; None if every vote is a candidate
    is_other: Tensor  # [..., outputs, candidates, inputs]: 0 for a candidate's owner, else 1
    products: Tensor  # [..., outputs, owners, inputs]: the dot products of the two votes
    squares: Tensor  # the same shape: the mean of their squared lengths


def standardised(children: Children) -> StandardVotes:
    activations = children.activations + TINY
    weights = (activations / activations.amax(-1, keepdim=True)).unsqueeze(-2)
    votes = children.votes.tensor.transpose(-3, -2).contiguous()
    squares = votes.square().sum(-1)
    mean_square = (squares * weights).mean((-2, -1), keepdim=True) / weights.mean(-1, keepdim=True)
    variance = mean_square / votes.shape[-1] + TINY**2
    scale = variance.sqrt()
    return StandardVotes(votes * (1 / scale).unsqueeze(-1), squares / variance, weights, scale)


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


def choose_candidates(given: StandardVotes, rank: Tensor) -> Candidates:
    """Every vote is a candidate. If there are too many, those of highest `rank` are, and so is the mean."""
    inputs, dim = given.votes.shape[-2:]
    numbers = torch.arange(inputs, device=rank.device)
    owners, rows, poses, pose_squares = None, numbers, given.votes, given.squares
    if inputs > MOST_CANDIDATES:
        owners = rank.topk(MOST_CANDIDATES).indices
        rows = pad(owners, (0, 1), value=-1)
        # take_along_dim would fix the batch size of an exported model.
        poses = poses.gather(-2, owners.unsqueeze(-1).expand(*owners.shape, dim))
        pose_squares = pose_squares.gather(-1, owners)
    is_other = (rows.unsqueeze(-1) != numbers).to(poses.dtype)
    squares = pose_squares.unsqueeze(-1) / 2 + given.squares.unsqueeze(-2) / 2
    return Candidates(owners, is_other, poses @ given.votes.mT, squares)


def candidate_ratios(candidates: Candidates, means: MeanFit, v: Tensor) -> Tensor:
    """[..., outputs, candidates, inputs]: each vote's likelihood under each candidate, over that by chance."""
    # Two votes for one pose have the correlation 1 − v.
    correlation, unexplained, dim = (1 - v).unsqueeze(-1), (v * (2 - v)).unsqueeze(-1), means.poses.shape[-1]
    excess = candidates.products - correlation * candidates.squares
    log_ratios = excess * (correlation / unexplained) - dim / 2 * unexplained.log()
    if candidates.owners is not None:
        log_ratios = torch.cat([log_ratios, means.log_ratios.unsqueeze(-2)], -2)
    return log_ratios.clamp(-LARGEST_LOG_RATIO, LARGEST_LOG_RATIO).exp() * candidates.is_other


def errors_of(candidates: Candidates, means: MeanFit) -> Tensor:
    """[..., outputs, candidates, inputs]: the noise variance that each vote's distance from each candidate suggests."""
    errors = (candidates.squares - candidates.products) * (1 / means.poses.shape[-1])
    return errors if candidates.owners is None else torch.cat([errors, means.errors.unsqueeze(-2)], -2)
