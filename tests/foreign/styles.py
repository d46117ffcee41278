"""Small routing layers in the styles that public code uses. None knows of routelens, but for `Marked`.

Each keeps its own links in `seen`, as [batch, *positions, inputs, outputs]: the truth that captures are held to.
All sizes are equal by default, so that no axis can be told by its size. Inputs are [batch, inputs, dim].
"""

import math

import torch
from torch import nn
from torch.autograd import Variable
from torch.nn import functional as F

import routelens

N = 4


def squash(s, dim=-1):
    norm = torch.linalg.vector_norm(s, dim=dim, keepdim=True)
    return s * norm / (1 + norm**2)


class Plain(nn.Module):
    """Logits [batch, inputs, outputs], and broadcast products."""

    def __init__(self, inputs=N, outputs=N, dim=N, iters=3, scale=0.5):
        super().__init__()
        self.iters, self.seen = iters, []
        self.weight = nn.Parameter(scale * torch.randn(inputs, outputs, dim, dim))

    def forward(self, x):
        self.seen = []
        return self.route(torch.einsum("ijdk,bik->bijd", self.weight, x))

    def route(self, u):
        b = self.start(u)
        for _ in range(self.iters):
            c = self.normalise(b)
            self.seen.append(c)
            v = self.squash((c.unsqueeze(-1) * u).sum(1))
            b = self.update(b, (u * v.unsqueeze(1)).sum(-1))
        return v

    def start(self, u):
        return torch.zeros_like(u[..., 0])

    def normalise(self, b):
        return b.softmax(2)

    def squash(self, s):
        return squash(s)

    def update(self, b, agreement):
        return b + agreement


class OutputsFirst(Plain):
    """Logits [batch, outputs, inputs] that change in place, matrix products, and the last step outside the loop."""

    def route(self, u):
        u = u.transpose(1, 2)
        b = Variable(torch.zeros(u.shape[:3]))
        for _ in range(self.iters - 1):
            c = torch.softmax(b, axis=1)
            self.seen.append(c.mT)
            v = squash(c[:, :, None] @ u.detach())
            b.data += (v @ u.mT).squeeze(2).data
        c = F.softmax(b, 1)
        self.seen.append(c.mT)
        return squash(torch.matmul(c[:, :, None], u)).squeeze(2)


class Prior(Plain):
    """Learned first logits with no batch axis; later ones have the batch folded into the inputs."""

    def __init__(self, *sizes, **options):
        super().__init__(*sizes, **options)
        self.prior = nn.Parameter(torch.randn(self.weight.shape[:2]))

    def route(self, u):
        c, b = self.prior.softmax(1), self.prior
        for step in range(self.iters):
            if step:
                c = F.softmax(b.reshape(-1, b.shape[-1]), dim=1).view(u.shape[:3])
            self.seen.append(c.expand(u.shape[:3]))
            v = squash((c[..., None] * u).sum(1))
            b = b + (u * v[:, None]).sum(-1)
        return v


class Repeated(Plain):
    """Outputs before the batch, and logits that carry the pose axis too."""

    axis = 0

    def route(self, u):
        u = u.permute(2, 0, 1, 3)
        b = torch.zeros(u.shape)
        for _ in range(self.iters):
            last = b.transpose(self.axis, -1)
            c = last.reshape(-1, last.shape[-1]).softmax(-1).view(last.shape).transpose(self.axis, -1)
            self.seen.append(c[..., 0].permute(1, 2, 0))
            v = squash((c * u).sum(2, keepdim=True))
            b = b + (u * v).sum(-1, keepdim=True)
        return v.squeeze(2).transpose(0, 1)


class Folded(Plain):
    """One bmm, with the batch and the outputs folded into its first axis."""

    def route(self, u):
        batch, inputs, outputs, dim = u.shape
        rows, b = u.transpose(1, 2).reshape(-1, inputs, dim), u.new_zeros(batch, inputs, outputs)
        for _ in range(self.iters):
            c = b.softmax(-1)
            self.seen.append(c)
            v = squash(torch.bmm(c.mT.reshape(-1, 1, inputs), rows))
            b = b + torch.bmm(rows, v.mT).view(batch, outputs, inputs).mT
        return v.view(batch, outputs, dim)


class Shared(Plain):
    """One set of logits for the whole batch, copied out with cat. Pooling the agreement is a fault."""

    axis = 2

    def route(self, u):
        b = torch.zeros(1, *u.shape[1:3], 1)
        for _ in range(self.iters):
            c = torch.cat([F.softmax(b, dim=self.axis)] * len(u))
            self.seen.append(c[..., 0])
            v = squash((c * u).sum(1, keepdim=True))
            b = b + (u * v).sum(-1, keepdim=True).mean(0, keepdim=True)
        return v.squeeze(1)


class Convolutional(nn.Module):
    """One convolution for all input types; each position routes by itself, with the positions last."""

    axis = 2

    def __init__(self, iters=3):
        super().__init__()
        self.iters, self.seen, self.conv = iters, [], nn.Conv2d(N, N * N, 1)

    def forward(self, x):
        self.seen = []
        grid = x[..., None, None] * torch.linspace(-2, 2, N * N).view(N, N)
        u = self.conv(grid.flatten(0, 1)).view(len(x), N, N, N, N, N)  # batch, inputs, outputs, dim, row, column
        b = u.new_zeros(len(x), N, N, 1, N, N)
        for _ in range(self.iters):
            c = b.softmax(self.axis)
            self.seen.append(c[:, :, :, 0].permute(0, 3, 4, 1, 2))
            v = squash((c * u).sum(1, keepdim=True), 3)
            b = b + (u * v).sum(3, keepdim=True)
        return v.mean((1, 4, 5))


class EM(Plain):
    """Its first links are filled in, not made by a softmax. Positions are folded into the batch."""

    floor = 1e-2

    def forward(self, x):
        self.seen, self.batch = [], len(x)
        x = torch.stack([x, x.flip(1)], 1).flatten(0, 1)
        return self.route(torch.einsum("ijdk,bik->bijd", self.weight, x), x.sum(-1, keepdim=True).sigmoid())

    def route(self, u, a):
        r = torch.full(u.shape[:3], 1 / u.shape[2])
        for _ in range(self.iters):
            self.seen.append(r.unflatten(0, (self.batch, -1)))
            w = self.weigh(r, a)
            w = (w / w.sum(1, keepdim=True)).unsqueeze(-1)
            mean = (w * u).sum(1, keepdim=True)
            variance = (w * (u - mean) ** 2).sum(1, keepdim=True) + self.floor
            r = self.normalise(-0.5 * ((u - mean) ** 2 / variance + (2 * math.pi * variance).log()).sum(-1))
        return mean.unflatten(0, (self.batch, -1)).sum((1, 2))

    def weigh(self, r, a):
        return r * a


class Marked(EM):
    """No softmax at all."""

    def weigh(self, r, a):
        return routelens.mark(r) * a

    def normalise(self, b):
        return b.exp() / b.exp().sum(-1, keepdim=True)


class OnePass(Plain):
    """Self-routing: the links come from a learned map of each input, which starts at zero."""

    def __init__(self, *sizes, **options):
        super().__init__(*sizes, **options)
        self.gate = nn.Parameter(torch.zeros(self.weight.shape[:3]))

    def forward(self, x):
        c = (self.gate @ x.unsqueeze(-1)).softmax(2)
        self.seen = [c[..., 0]]
        return (c * torch.einsum("ijdk,bik->bijd", self.weight, x)).sum(1)


class InvertedStep(Plain):
    """One step a call. The votes are never made, and the outputs are layer-normalised."""

    def forward(self, x, v=None):
        if v is None:
            c = torch.zeros(self.weight.shape[:2]).softmax(1)
            self.seen = [c.expand(len(x), -1, -1)]
            s = torch.einsum("ij,bik,ijdk->bjd", c, x, self.weight)
        else:
            c = torch.einsum("bik,ijdk,bjd->bji", x, self.weight, v).softmax(1)
            self.seen.append(c.mT)
            s = torch.einsum("bji,bik,ijdk->bjd", c, x, self.weight)
        return F.layer_norm(s, s.shape[-1:])


class Concurrent(nn.Module):
    """The parent holds the loop, interleaves its layers, and calls `.forward`, which fires no hook."""

    def __init__(self, iters=3):
        super().__init__()
        self.iters, self.low, self.high = iters, InvertedStep(), InvertedStep()

    def forward(self, x):
        low = high = None
        for _ in range(self.iters):
            low = self.low.forward(x, low)
            high = self.high.forward(low, high)
        return high


class Slots(nn.Module):
    """Slot Attention: a random start, a softmax over slots, then a mean over inputs."""

    def __init__(self, iters=3):
        super().__init__()
        self.iters, self.seen = iters, []
        self.q, self.k, self.v, self.cell = nn.Linear(N, N), nn.Linear(N, N), nn.Linear(N, N), nn.GRUCell(N, N)

    def forward(self, x):
        self.seen, slots, keys, values = [], torch.randn(len(x), N, N), self.k(x), self.v(x)
        for _ in range(self.iters):
            attention = (self.q(slots) @ keys.mT).softmax(1)
            self.seen.append(attention.mT)
            attention = attention + 1e-8
            means = (attention / attention.sum(-1, keepdim=True)) @ values
            slots = self.cell(means.flatten(0, 1), slots.flatten(0, 1)).view_as(slots)
        return slots


class Experts(nn.Module):
    """A mixture of experts, with every expert run on every token."""

    def __init__(self):
        super().__init__()
        self.seen, self.gate = [], nn.Linear(N, N)
        self.experts = nn.ModuleList(nn.Linear(N, N) for _ in range(N))

    def forward(self, x):
        shares = self.gate(x).softmax(-1)
        self.seen = [shares]
        return (shares[..., None] * torch.stack([expert(x) for expert in self.experts], 2)).sum(2)


class StackedExperts(nn.Module):
    """One gate for the whole image, as a module; the experts are one tensor."""

    def __init__(self):
        super().__init__()
        self.seen, self.weight = [], nn.Parameter(torch.randn(N, N, N))
        self.gate = nn.Sequential(nn.Linear(N, N), nn.Tanh(), nn.Linear(N, N), nn.Softmax(-1))

    def forward(self, x):
        shares = self.gate(x.mean(1))
        self.seen = [shares[:, None]]
        return torch.einsum("be,bd,edo->bo", shares, x.mean(1), self.weight)


class SparseExperts(Experts):
    """Each token goes to its two best experts."""

    def forward(self, x):
        tokens = x.flatten(0, 1)
        shares, chosen = self.choose(self.gate(tokens), x.shape[:2])
        result = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows, ranks = torch.where(chosen == number)
            result.index_add_(0, rows, shares[rows, ranks, None] * expert(tokens[rows]))
        return result.view_as(x)

    def choose(self, scores, leading):
        shares, chosen = scores.softmax(-1).topk(2)
        self.seen = [torch.zeros_like(scores).scatter(1, chosen, shares).unflatten(0, leading)]
        return shares, chosen


class TopFirstExperts(SparseExperts):
    def choose(self, scores, leading):
        best, chosen = scores.topk(2)
        self.seen = [scores.masked_fill(scores < best[:, -1:], -math.inf).softmax(-1).unflatten(0, leading)]
        return best.softmax(-1), chosen


class Classifier(nn.Module):
    """A CapsNet for 28 × 28 images, with self-attention before its routing and a decoder after it."""

    def __init__(self, rounds=3, layer=Plain):
        super().__init__()
        self.conv, self.mix = nn.Conv2d(1, 8, 14, 7), nn.Linear(N, N)
        self.digits, self.decoder = layer(18, 10, N, rounds), nn.Linear(10 * N, 10)

    def forward(self, images):
        x = self.conv(images).view(len(images), 18, N)
        x = x + (self.mix(x) @ x.mT).softmax(-1) @ x
        poses = self.digits(squash(x))
        mask = F.one_hot(poses.norm(dim=-1).softmax(-1).argmax(-1), 10).float()
        return mask, poses, self.decoder((poses * mask[..., None]).flatten(1))[:, :7]


def changed(style, **members):
    return type(style.__name__, (style,), members)


def truth(model):
    """By layer name, [iteration, batch, *positions, inputs, outputs]."""
    layers = {name or "layer": module for name, module in model.named_modules() if hasattr(module, "seen")}
    return {name: torch.stack(module.seen).detach() for name, module in layers.items()}


ITERATING = [Plain, OutputsFirst, Prior, Repeated, Folded, Convolutional, EM, Marked, Concurrent, Slots]
SOUND = [*ITERATING, OnePass, Experts, StackedExperts, SparseExperts, TopFirstExperts]
