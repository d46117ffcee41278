"""Small functions that routers and measures share. Each has a finite gradient everywhere."""

import math

import torch
from torch import Tensor

from routelens.kernels import switch

TINY = 1e-12  # guards divisions by quantities that can be exactly zero
SHORTEST = 1e-8  # a shorter vector has no direction


def length(vectors: Tensor, keepdim: bool = False) -> Tensor:
    # Unlike sqrt(sum(x²)), vector_norm has the subgradient 0 at the zero vector.
    return torch.linalg.vector_norm(vectors, dim=-1, keepdim=keepdim)


def unit(vectors: Tensor) -> Tensor:
    return vectors / length(vectors, keepdim=True).clamp_min(SHORTEST)


def squash(vectors: Tensor) -> Tensor:
    """Shorten each vector along the last axis: it keeps its direction, and its length n becomes n² / (1 + n²)."""
    norm = length(vectors, keepdim=True)
    return vectors * (norm / (1 + norm.square()))


def softmax(logits: Tensor) -> Tensor:
    """Over the last axis. torch's CPU code does not vectorise one shorter than 16, so that is moved to the front."""
    # A compiler or an exporter would fix the batch size if it saw it compared.
    slow = not torch.compiler.is_compiling() and logits.is_cpu and logits.shape[-1] < 16 and logits.numel() >= 2**12
    if slow and switch.allows(logits):
        return logits.movedim(-1, 0).softmax(0).movedim(0, -1).contiguous()
    return logits.softmax(-1)


def best_position(scores: Tensor) -> Tensor:
    """[batch, *positions, classes] to [batch, classes]. The positions left are p4's rotations, if any."""
    return scores.unsqueeze(1).flatten(1, -2).amax(1)


def shares(links: Tensor) -> Tensor:
    """Links rescaled to sum to 1 over outputs. A row of zeros prefers no output, so it becomes uniform."""
    positive = links.clamp_min(torch.finfo(torch.float32).tiny ** 0.5)
    return positive / positive.sum(-1, keepdim=True)


def entropy_of_shares(p: Tensor) -> Tensor:
    """Entropy over the J outputs, divided by ln J: [..., J] to [...], from 0 to 1. No share may be 0."""
    return -(p * p.log()).sum(-1) / math.log(max(p.shape[-1], 2))


def normalised_entropy(links: Tensor) -> Tensor:
    return entropy_of_shares(shares(links))
