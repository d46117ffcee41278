"""Task losses, each averaged over the batch, and the entropy loss."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, relu

from routelens.models.network import NetworkOutput
from routelens.settings import Settings


def margin(activations: Tensor, labels: Tensor, faulty: bool = False) -> Tensor:
    """Sabour et al.'s margin loss. Venkataraman et al.'s CNNs used a `faulty` form, which raises wrong classes too."""
    classes = torch.arange(activations.shape[-1], device=labels.device)
    present = labels if labels.ndim == 2 else labels.unsqueeze(-1) == classes
    too_low = relu(0.9 - activations).square()
    too_high = too_low if faulty else relu(activations - 0.1).square()
    return torch.where(present, too_low, 0.5 * too_high).sum(-1).mean()


def task_loss(name: str, scores: Tensor, labels: Tensor, scores_are_lengths: bool) -> Tensor:
    """`labels` are class numbers [batch], or true and false for each class [batch, classes]."""
    if labels.ndim == 2:
        if name == "margin" or (name == "auto" and scores_are_lengths):
            return margin(scores if scores_are_lengths else scores.sigmoid(), labels)
        logits = scores.logit(1e-6) if scores_are_lengths else scores
        return binary_cross_entropy_with_logits(logits, labels.to(scores.dtype))
    if name == "cross-entropy" or (name == "auto" and not scores_are_lengths):
        return cross_entropy(scores, labels)
    on_lengths = scores_are_lengths and name in ("auto", "margin")
    return margin(scores if on_lengths else scores.softmax(-1), labels, faulty=name == "p1-cnn-margin")


def accuracy(scores: Tensor, labels: Tensor, scores_are_lengths: bool) -> Tensor:
    """The share of the batch's examples for which every label is right."""
    if labels.ndim == 2:
        return ((scores > 0.5 * scores_are_lengths) == labels).all(-1).float().mean()
    return (scores.argmax(-1) == labels).float().mean()


def entropy_loss(outcome: NetworkOutput) -> Tensor:
    """Venkataraman et al.'s loss: the links' normalised entropy, summed over layers and averaged over the batch."""
    return torch.stack([result.entropy.mean() for result in outcome.routed.values()]).sum()


def total_loss(
    settings: Settings, outcome: NetworkOutput, labels: Tensor, scores_are_lengths: bool, entropy_weight: Tensor
) -> Tensor:
    scores = outcome.scores.to(torch.promote_types(outcome.scores.dtype, torch.float32))
    loss = task_loss(settings.loss, scores, labels, scores_are_lengths)
    if outcome.reconstruction_error is not None:
        loss = loss + settings.reconstruction_weight * outcome.reconstruction_error.mean()
    if not settings.entropy_weight:
        return loss
    entropy = entropy_loss(outcome) * (settings.batch_size if settings.entropy_reduction == "sum" else 1)
    return (loss * (1 - entropy_weight) if settings.entropy_mix == "blend" else loss) + entropy_weight * entropy
