"""Replacement links for a sparse gate. None of them runs more experts for a token than the gate did."""

import numpy as np
import torch
from torch import Tensor

from routelens.capture.captured import CapturedBatch
from routelens.capture.trace import DENSE

# What each kind of intervention means here.
MEANINGS = {
    "random": "random experts",
    "shuffled": "another token's experts",
    "uniform": "equal weights on the chosen experts",
    "hardened": "only the strongest expert",
}


def is_sparse(run: CapturedBatch, name: str) -> bool:
    links = run.trace[name].links[-1]
    return run.trace[name].kind == "experts" and bool((links[links.any(-1)] != 0).float().mean() < DENSE)


def equal_weights(links: Tensor) -> Tensor:
    """Share each token's total weight equally among its chosen experts."""
    chosen = links != 0
    return chosen * links.sum(-1, keepdim=True) / chosen.sum(-1, keepdim=True).clamp_min(1)


def without_expert(links: Tensor, expert: int) -> Tensor:
    """Remove one expert, and scale up each token's other experts so that its total weight stays the same."""
    rest = links.index_fill(-1, torch.tensor(expert, device=links.device), 0)
    left = rest.sum(-1, keepdim=True)
    return rest * torch.where(left != 0, links.sum(-1, keepdim=True) / left, 1)


def redrawn(kind: str, links: Tensor, real: Tensor | None, generators: list[np.random.Generator]) -> Tensor:
    """Random or shuffled links [batch, tokens, experts]. Padding and dropped tokens are left as they are."""
    routed = links.any(-1) if real is None else links.any(-1) & real
    changed = links.clone()
    for example, tokens, random in zip(changed, routed, generators, strict=True):
        rows = example[tokens]
        if kind == "random":
            rows = rows.gather(1, torch.from_numpy(random.random(rows.shape).argsort(1)).to(rows.device))
        else:  # one cycle through all the tokens, so that none keeps its own
            order = torch.from_numpy(random.permutation(len(rows)))
            rows[order] = rows[order.roll(1)]
        example[tokens] = rows
    return changed


def real_tokens(run: CapturedBatch, name: str) -> Tensor | None:
    layer = run.trace[name]
    if layer.padding is not None:
        return ~layer.padding
    return run.data.real_tokens if layer.token_axis == 1 else None
