"""What must hold for every router."""

import pytest
import torch
from torch.testing import assert_close

from routelens.routing import ROUTERS, Routing
from routelens.routing.dispatch import run_untrained

every_router = pytest.mark.parametrize("router", [*ROUTERS, "uniform"])


def route(votes, router, iterations=3, activations=None):
    """Unlike `routelens.route`, it takes routers whose weights need training."""
    return run_untrained(Routing(router, iterations), votes, activations, votes.flatten(-2))


def example(batch=3, inputs=5, outputs=4, dim=3):
    return torch.randn(batch, inputs, outputs, dim).double(), torch.rand(batch, inputs).double() + 0.5


@every_router
def test_gradcheck(router):
    def routed(votes, activations):
        result = route(votes, router, 3, activations=activations)
        return result.outputs, result.activations, result.entropy + 0 * votes.sum()

    assert torch.autograd.gradcheck(routed, [tensor.requires_grad_() for tensor in example(1, 4, 3, 2)])


@pytest.mark.parametrize("router", [*ROUTERS, "uniform", "random"])
@pytest.mark.parametrize("kind", ["zero", "identical", "huge", "tiny", "inactive", "one parent"])
@pytest.mark.parametrize("iterations", [3, 10])
def test_awkward_votes_stay_finite(router, kind, iterations):
    votes = torch.randn(2, 4, 1 if kind == "one parent" else 2, 16)
    votes = {"zero": 0 * votes, "identical": torch.ones_like(votes), "huge": 1e6 * votes, "tiny": 1e-20 * votes}.get(
        kind, votes
    )
    activations = torch.full((2, 4), float(kind != "inactive"))
    result = route(votes.requires_grad_(), router, iterations, activations=activations)
    (result.outputs.sum() + result.activations.sum() + result.entropy.sum()).backward()
    for tensor in (result.outputs, result.activations, result.couplings, votes.grad):
        assert tensor.isfinite().all()


@every_router
def test_permuting_inputs_and_outputs_permutes_the_result(router):
    votes, activations = example()
    inputs, outputs = torch.tensor([3, 0, 4, 2, 1]), torch.tensor([2, 0, 3, 1])
    plain = route(votes, router, 4, activations=activations)
    permuted = route(votes[:, inputs][:, :, outputs], router, 4, activations=activations[:, inputs])
    assert_close(permuted.outputs, plain.outputs[:, outputs])
    assert_close(permuted.couplings, plain.couplings[:, :, inputs][..., outputs])


@every_router
def test_no_image_affects_another(router):
    votes, activations = example()
    votes[1:] *= 10
    together = route(votes, router, 4, activations=activations)
    alone = route(votes[0], router, 4, activations=activations[0])
    assert_close(together.outputs[0], alone.outputs)
    assert_close(together.couplings[:, 0], alone.couplings)


@every_router
def test_a_short_run_is_the_start_of_a_long_one(router):
    votes, _ = example()
    short, cut = route(votes, router, 2), route(votes, router, 5).after(2)
    assert_close(cut.outputs, short.outputs)
    assert_close(cut.couplings, short.couplings)


@every_router
def test_links_are_float32_under_bfloat16(router):
    votes = example()[0].bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        links = route(votes, router).couplings
    assert_close(links, route(votes.float(), router).couplings)
