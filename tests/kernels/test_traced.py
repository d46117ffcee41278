"""Routers compiled from their own code, against the loop in float64."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

import routelens
from routelens.kernels import switch
from routelens.routing import ROUTERS, traced
from routelens.routing.history import keeping_last_steps
from routelens.routing.kernels import graph, lanes, trust
from routelens.routing.traced import TracedResult, long_run
from routelens.training import step

SIZES = (5, 3, 7)


@pytest.fixture(autouse=True)
def in_a_long_run(kernels_at_any_size, monkeypatch):
    monkeypatch.setattr(switch, "SMALLEST", {"cpu": 2**18})  # so that no fused kernel takes these calls
    with long_run():
        yield


def example(sizes=SIZES):
    """21 positions, which leave lanes over, in the memory order of a convolution's votes."""
    return (0.4 * torch.randn(3, sizes[0], 7, *sizes[1:])).transpose(1, 2), torch.rand(3, 7, sizes[0])


def everything(router, votes, activations, dtype, iterations=3, **options):
    """Every result, and the gradients of the votes, the activations and the options that a layer learns."""
    learned = {name: x + 0.3 for name, x in ROUTERS[router].learned(votes.shape[-2]).items() if name not in options}
    leaves = [x.to(dtype, copy=True).requires_grad_() for x in (votes, activations, *learned.values())]
    options |= dict(zip(learned, leaves[2:], strict=True))
    result = routelens.route(leaves[0], router, iterations, activations=leaves[1], **options)
    assert isinstance(result, TracedResult) == (dtype == torch.float32)
    found = [result.outputs, result.activations, result.entropy, result.links[-1], result.after(iterations - 1).outputs]
    gradients = torch.autograd.grad(sum(x.sin().sum() for x in found), leaves, materialize_grads=True)
    return [*found, *gradients]


def assert_matches_float64(*given, **options):
    found, expected = (everything(*given, dtype, **options) for dtype in (torch.float32, torch.float64))
    for ours, right in zip(found, expected, strict=True):
        assert_close(ours.double(), right, rtol=0, atol=2e-4 * max(float(right.detach().abs().max()), 1e-2))


@pytest.mark.parametrize("router", traced.ROUTERS)
def test_results_and_gradients(router):
    votes, activations = example()
    assert_matches_float64(router, votes, activations)
    for awkward in (0 * votes, 0 * votes + 1, 1e6 * votes, 1e-20 * votes):
        for scale in (0, 1):
            assert all(x.isfinite().all() for x in everything(router, awkward, scale * activations, torch.float32))


@pytest.mark.parametrize(
    ("router", "sizes", "options"),
    [
        ("em", (1, 1, 1), {}),
        ("sda", (3, 17, 20), {}),
        ("em", SIZES, {"detach_links": True}),
        ("leave-one-out", (3, 2, 2), {"noise_shift": None}),
        ("group", SIZES, {"alpha": 500.0}),
    ],
)
def test_other_sizes_and_options(router, sizes, options):
    assert_matches_float64(router, *example(sizes), iterations=2, **options)


def test_a_new_value_of_an_option_compiles_nothing():
    assert_matches_float64("em", *example())
    programs = lanes._program.cache_info().currsize
    assert_matches_float64("em", *example(), inverse_temperature=2, variance_eps=0.5)
    assert lanes._program.cache_info().currsize == programs


def test_keeping_the_last_step_changes_no_bit():
    route = partial(routelens.route, example()[0].requires_grad_(), "em")
    with keeping_last_steps(1):
        short = route()
    assert short.couplings[:2].isnan().all() and short.links[2].equal(route().links[2])
    assert short.logits.equal(route().logits)


def test_a_second_derivative():
    def curvature(votes):
        (gradient,) = torch.autograd.grad(routelens.route(votes, "em").outputs.sin().sum(), votes, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), votes)[0].float()

    votes = example()[0].requires_grad_()
    expected = curvature(votes.double())
    assert_close(curvature(votes), expected, rtol=0, atol=1e-3 * float(expected.abs().max()))


@pytest.mark.parametrize(
    ("router", "inputs", "options"),
    [
        ("sda", 5, {"global_mean": True}),
        ("leave-one-out", 33, {}),
        ("em", 5, {"beta_a": torch.ones(3, 7, 3)}),
        ("em", 5, {"edit": lambda links, step: links}),
        ("em", 5, {"links": "random"}),
    ],
)
def test_the_loop_takes_what_one_position_cannot_do(router, inputs, options):
    votes = example((inputs, 3, 7))[0].requires_grad_()
    assert not isinstance(routelens.route(votes, router, **options), TracedResult)


def test_wrong_code_is_noticed_and_the_loop_runs(monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(trust, "_verdicts", {})
        patch.setitem(graph.ELEMENTWISE, "sqrt", lambda a: a)
        assert_matches_float64("dynamic", *example((2, 2, 3)), iterations=2)
    assert "plain loop" in caplog.text


def test_training_changes_over_to_the_kernels_and_learns_the_same(monkeypatch, tmp_path):
    def weights(first_step):
        monkeypatch.setattr(step, "LONG_RUN_FROM", first_step)
        settings = {"arch": "scene-caps", "data": "scenes:objects=1", "steps": 6, "validation": 0.001, "device": "cpu"}
        routelens.train(tmp_path / f"{first_step}.pt", **settings)
        return routelens.load(tmp_path / f"{first_step}.pt").objects.weight

    plain, compiled = weights(6), weights(2)
    assert not compiled.equal(plain)
    assert_close(compiled, plain, rtol=0, atol=1e-3)
