"""A CapsNet in plain PyTorch that takes the weights of `capsnet-small`, so that both must give the same results."""

import torch
from torch import nn


def squash(vectors):
    length = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
    return vectors * length / (1 + length**2)


class Digits(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.weight, self.iterations = nn.Parameter(0.1 * torch.randn(288, classes, 16, 8)), 3

    def forward(self, poses):
        votes = torch.einsum("ijdk,bik->bijd", self.weight, poses)
        logits = votes.new_zeros(votes.shape[:3])
        for _ in range(self.iterations):
            outputs = squash((logits.softmax(2)[..., None] * votes).sum(1))
            logits = logits + (votes * outputs[:, None]).sum(-1)
        return outputs


class CapsNet(nn.Module):
    def __init__(self, classes=10):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 32, 9), nn.ReLU(), nn.Conv2d(32, 64, 9, 2))
        self.classes = Digits(classes)

    def forward(self, images):
        features = self.stem(images).permute(0, 2, 3, 1)
        return self.classes(squash(features.reshape(len(images), 288, 8))).norm(dim=-1)


def twin_of(network):
    twin = CapsNet(len(network.task.classes))
    twin.load_state_dict(network.state_dict())
    return twin
