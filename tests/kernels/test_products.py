"""The CPU kernels that serve every router through `Votes`."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import routelens
from routelens.routing.kernels import jit, low_rank, tiles
from routelens.routing.kernels.form import Form
from routelens.routing.maths import softmax
from routelens.routing.votes import Votes


@pytest.mark.parametrize("sizes", [(5, 3, 7), (1, 1, 1), (4, 17, 16), (33, 10, 12)])
def test_products_and_gradients_match_float64(sizes):
    low_rank.compare(torch.device("cpu"), Form(*sizes), tolerance=1e-5)


@pytest.mark.parametrize("router", ["em", "group", "sda", "sda-p1", "calibrated"])
@pytest.mark.parametrize("iterations", [3, 40])  # 40 take more than one set of placeholders
def test_routers_match_float64(router, iterations):
    votes, activations = (0.4 * torch.randn(2, 3, 5, 3, 7)).requires_grad_(), torch.rand(2, 3, 5).requires_grad_()
    found = []
    for dtype in (torch.float32, torch.float64):
        result = routelens.route(votes.to(dtype), router, iterations, activations=activations.to(dtype))
        loss = result.outputs.sin().sum() + result.entropy.sum()
        gradients = torch.autograd.grad(loss, [votes, activations], materialize_grads=True)
        found.append([result.outputs.float(), result.couplings.float(), *gradients])
    for ours, right in zip(*found, strict=True):
        assert_close(ours, right, rtol=0, atol=2e-4 * float(right.detach().abs().max()))


def test_a_backward_pass_that_stops_short_leaves_nothing_behind():
    tensor, weights = torch.randn(2, 5, 3, 7, requires_grad=True), torch.rand(2, 5, 3, requires_grad=True)
    votes = Votes(tensor)
    total = votes.weighted_sum(weights).sum()
    assert isinstance(votes._products, low_rank.LowRank)
    torch.autograd.grad(total, weights, retain_graph=True)
    assert_close(torch.autograd.grad(total, tensor)[0], weights.unsqueeze(-1).expand_as(tensor))


def test_operands_may_broadcast():
    tensor, weights = torch.randn(2, 5, 3, 7), torch.rand(5, 3)
    assert_close(Votes(tensor).weighted_sum(weights), torch.einsum("bijd,ij->bjd", tensor, weights))


def test_softmax_over_a_short_axis():
    logits = 5 * torch.randn(40, 50, 10)
    assert softmax(logits).is_contiguous()
    assert_close(softmax(logits), logits.double().softmax(-1).float())


def apply(code, function, at):
    (at.results + code.chunk * 50).store(function((at.values + code.chunk * 50).load(50)))


@pytest.mark.parametrize(
    ("name", "values"), [("exp", torch.linspace(-87, 87, 5000)), ("log", torch.logspace(-30, 30, 5000))]
)
def test_exp_and_log_are_as_good_as_float32(name, values):
    results = torch.empty_like(values)
    jit.launch(apply, getattr(tiles, name), 100, values=values, results=results)
    np.testing.assert_allclose(results, getattr(np, name)(values.numpy().astype(float)), rtol=3e-7)


def test_kernels_run_without_openmp(monkeypatch):
    monkeypatch.setattr(jit, "_openmp", lambda: None)
    low_rank.compare(torch.device("cpu"), Form(5, 3, 7), tolerance=1e-5)
