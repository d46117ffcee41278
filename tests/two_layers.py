"""A capsule network of two routed layers in plain PyTorch, as a researcher would bring it."""

import torch
from torch import nn


def squash(s):
    n = s.norm(dim=-1, keepdim=True)
    return s * n / (1 + n**2)


class Capsules(nn.Module):
    def __init__(self, inputs, input_dim, outputs, dim, iterations):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs, outputs, dim, input_dim) * (outputs / inputs / input_dim) ** 0.5)
        self.iterations = iterations

    def forward(self, poses):
        votes = torch.einsum("ijdk,bik->bijd", self.weight, poses)
        logits = votes.new_zeros(votes.shape[:3])
        for _ in range(self.iterations):
            outputs = squash((logits.softmax(2)[..., None] * votes).sum(1))
            logits = logits + (votes * outputs[:, None]).sum(-1)
        return outputs


class Net(nn.Module):
    def __init__(self, iterations=3, classes=10):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 16, 9), nn.ReLU(), nn.Conv2d(16, 16, 9, 2))
        self.parts = Capsules(72, 8, 12, 8, iterations)
        self.wholes = Capsules(12, 8, classes, 8, iterations)

    def forward(self, images):
        primary = squash(self.stem(images).permute(0, 2, 3, 1).reshape(len(images), 72, 8))
        return self.wholes(self.parts(primary)).norm(dim=-1)
