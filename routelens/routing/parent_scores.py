"""How right links are, where each input's true parent is known.

Each measure takes `links` [..., inputs, outputs] and gives one value for each input. Rows are first scaled to sum
to 1. `parents` [..., inputs] holds the true outputs, or -1: average over `parents >= 0`, as `mean_scores` does.
"""

import torch
from torch import Tensor

from routelens.routing.maths import shares


def parent_accuracy(links: Tensor, parents: Tensor) -> Tensor:
    """1 where the strongest link goes to the true parent. Where n links tie for strongest, each earns 1/n."""
    strongest = (links == links.amax(-1, keepdim=True)).to(shares(links).dtype)
    return (strongest * _true_rows(links, parents)).sum(-1) / strongest.sum(-1)


def confidence(links: Tensor) -> Tensor:
    """The strongest link."""
    return shares(links).amax(-1)


def brier(links: Tensor, parents: Tensor) -> Tensor:
    """The squared distance to the true one-hot row, from 0 to 2."""
    return (shares(links) - _true_rows(links, parents).to(links.dtype)).square().sum(-1)


def mean_scores(links: Tensor, parents: Tensor) -> dict[str, float]:
    """The three measures, by their column names, over the inputs that have a parent."""
    each = {
        "parent_accuracy": parent_accuracy(links, parents),
        "confidence": confidence(links),
        "brier": brier(links, parents),
    }
    return {name: values[parents >= 0].mean().item() for name, values in each.items()}


def _true_rows(links: Tensor, parents: Tensor) -> Tensor:
    return parents.unsqueeze(-1) == torch.arange(links.shape[-1], device=links.device)
