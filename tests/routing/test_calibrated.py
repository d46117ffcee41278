import math

import pytest
import torch
from hypothesis import given, strategies as st
from scipy.optimize import brentq
from scipy.special import softmax
from scipy.stats import entropy as nats

from routelens import InputError, LayerTrace, entropy, route
from routelens.routing.routers.calibrated import sharpened


def random_votes(seed, *shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def objective(votes, links, feedback):
    """G of docs/calibrated.md and its τ, for links [iteration, batch, inputs, outputs]."""
    inputs, outputs = votes.shape[1:3]
    uniform = (votes.sum(1) / outputs).norm(dim=-1)
    coldest = 0.01 * (uniform**3 / (1 + uniform**2)).sum(-1) / inputs + 1e-12
    mixed = torch.einsum("tbij,bijd->tbjd", feedback * links + (1 - feedback) / outputs, votes).norm(dim=-1)
    return (mixed - mixed.atan()).sum(-1) / feedback + coldest * torch.special.entr(links).sum((-2, -1)), coldest


@given(
    seed=st.integers(0, 999),
    inputs=st.integers(1, 40),
    outputs=st.integers(2, 12),
    dim=st.sampled_from([1, 4, 16]),
    scale=st.floats(0.05, 20),
    h=st.floats(0.05, 0.95),
    feedback=st.sampled_from([0.1, 0.5, 1.0]),
)
def test_each_step_raises_the_objective_by_what_is_proved(seed, inputs, outputs, dim, scale, h, feedback):
    votes = scale * random_votes(seed, 3, inputs, outputs, dim)
    links = route(votes, "calibrated", 12, entropy=h, feedback=feedback).couplings
    values, coldest = objective(votes, links, feedback)
    promised = coldest / 2 * links.diff(dim=0).abs().sum(-1).square().sum(-1)
    assert (values.diff(dim=0) >= promised - 1e-9 * values[1:]).all()
    assert (torch.special.entr(links).sum(-1) / math.log(outputs) >= h - 1e-8).all()


@pytest.mark.parametrize("shape", [(16, 32, 10, 16), (8, 288, 10, 16), (32, 8, 2, 16), (16, 16, 32, 8)])
@pytest.mark.parametrize("scale", [0.05, 1, 20])
@pytest.mark.parametrize("h", [0.4, 0.6, 0.8])
def test_it_converges_to_the_entropy_asked_for(shape, scale, h):
    links = route(scale * random_votes(0, *shape).float(), "calibrated", 100, entropy=h).couplings
    measured = entropy({"layer": LayerTrace([links[-1]])}).iloc[0]
    assert measured["entropy"] == pytest.approx(h, abs=0.02)
    assert measured["information"] > 0.5 * (1 - h)
    assert links[-1].max() < 0.99
    assert (links[-1] - links[-2]).abs().amax((1, 2)).median() < 1e-4


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 3e-3), (torch.float64, 1e-9)])
@pytest.mark.parametrize("h", [0.05, 0.5, 0.99])
def test_the_temperature_is_scipys(dtype, error, h):
    scores = 100 * random_votes(1, 100, 6) * random_votes(2, 100, 6).exp()
    scores[0] = torch.tensor([5, 5, 5, 5, 5, 4.9])
    for row, got in zip(scores.numpy(), sharpened(scores.to(dtype), h).softmax(-1), strict=True):

        def excess(beta, row=row):
            return nats(softmax(beta * row)) / math.log(6) - h

        beta = 1 if excess(1) > 0 else brentq(excess, 0, 1, xtol=1e-15)
        assert got.tolist() == pytest.approx(softmax(beta * row), abs=error)


def test_tied_parents_share_equally():
    votes = random_votes(0, 5, 1, 3).expand(5, 4, 3).clone().requires_grad_()
    result = route(votes, "calibrated", 5, entropy=0.1)
    result.outputs.square().sum().backward()
    assert result.couplings.flatten().tolist() == pytest.approx([0.25] * 100)
    assert votes.grad.isfinite().all()


def test_entropy_one_is_uniform_routing():
    votes = random_votes(0, 5, 4, 3)
    torch.testing.assert_close(route(votes, "calibrated", entropy=1).outputs, route(votes, "uniform").outputs)


def test_gradcheck_where_some_rows_are_at_the_lowest_temperature():
    votes = random_votes(3, 6, 3, 2)
    votes[0] *= 1e-3
    assert route(votes, "calibrated", entropy=0.3).couplings[-1, 0].max() < 0.6
    assert torch.autograd.gradcheck(lambda u: route(u, "calibrated", entropy=0.3).outputs, votes.requires_grad_())


def test_a_tolerance_stops_each_image_by_itself_near_the_limit():
    votes, steps = random_votes(0, 6, 20, 5, 8), []

    def count(links, step):
        steps.append(step)
        return links

    stopped = route(votes, "calibrated", 1000, tolerance=1e-7, edit=count)
    assert len(steps) < 200 and len(stopped.couplings) == 1000
    torch.testing.assert_close(stopped.outputs, route(votes, "calibrated", 300).outputs, atol=1e-5, rtol=0)
    loose = route(votes, "calibrated", 100, tolerance=0.02).outputs
    alone = [route(one, "calibrated", 100, tolerance=0.02).outputs for one in votes]
    torch.testing.assert_close(loose, torch.stack(alone))


@pytest.mark.parametrize("option", [{"entropy": 0}, {"entropy": 1.5}, {"feedback": math.nan}, {"tolerance": -1}])
def test_bad_options(option):
    with pytest.raises(InputError, match=next(iter(option))):
        route(torch.ones(2, 2, 2), "calibrated", **option)


@pytest.mark.parametrize("outputs", [2, 7, 32])
def test_the_cpu_kernel_matches_float64(outputs, caplog):
    scores = 100 * random_votes(0, 9001, outputs) * random_votes(1, 9001, 1).exp()
    scores[0] = 0
    weights = random_votes(2, 9001, outputs)

    def links_and_gradient(dtype):
        given = scores.to(dtype).requires_grad_()
        links = sharpened(given, 0.6).softmax(-1)
        return links.detach(), *torch.autograd.grad((links * weights).sum(), given)

    for got, want in zip(links_and_gradient(torch.float32), links_and_gradient(torch.float64), strict=True):
        assert (got - want).norm() < 1e-4 * want.norm()
    assert not caplog.records  # it did not fall back to torch
