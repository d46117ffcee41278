"""Keeping only the last steps of routing, in the loop and in the fused kernels."""

import weakref

import pytest
import torch

import routelens
from routelens.kernels import switch
from routelens.routing.fused import FusedResult
from routelens.routing.history import forgotten, keeping_last_steps


def assert_keeps_only_the_last(n, short, whole):
    assert torch.equal(short.outputs, whole.outputs) and torch.equal(short.entropy, whole.entropy)
    assert torch.equal(short.vote_sums, whole.vote_sums)
    for steps_of in (lambda result: result.links, lambda result: [each.poses for each in result.parents]):
        found, expected = steps_of(short), steps_of(whole)
        assert [each.shape for each in found] == [each.shape for each in expected]
        assert all(each.isnan().all() and each.untyped_storage().nbytes() == 4 for each in found[:-n])
        assert torch.equal(torch.stack(found[-n:]), torch.stack(expected[-n:]))
        assert found[-1].untyped_storage().nbytes() <= n * found[-1].nbytes


@pytest.mark.parametrize("router", ["dynamic", "optim", "attention", "uniform"])
@pytest.mark.parametrize("n", [1, 2, 4, 9])
def test_the_kernels_record_only_the_last_steps(device, router, n):
    votes = torch.randn(2, 5, 3, 7, device=device)
    with keeping_last_steps(n):
        short = routelens.route(votes, router, 4)
    assert isinstance(short, FusedResult)
    assert_keeps_only_the_last(n, short, routelens.route(votes, router, 4))


@pytest.mark.parametrize(
    "plan", [{"router": "dynamic"}, {"router": "em"}, {"router": "calibrated", "tolerance": 0.1}], ids=str
)
@pytest.mark.parametrize("n", [1, 2, 7, 9])
def test_the_loop_keeps_only_the_last_steps(plan, n):
    votes = torch.randn(2, 5, 3, 7)
    with switch.kernels(False):
        with keeping_last_steps(n):
            short = routelens.route(votes, iterations=8, **plan)
        assert_keeps_only_the_last(n, short, routelens.route(votes, iterations=8, **plan))


def test_the_loop_frees_links_while_it_runs():
    seen, alive = [], []

    def watch(links, step):
        seen.append(weakref.ref(links))
        alive.append(sum(each() is not None for each in seen))
        return links

    with keeping_last_steps(2):
        routelens.route(torch.randn(2, 5, 3, 7), iterations=20, edit=watch)
    assert max(alive) == 3


def test_gradients_are_unchanged_and_links_read_later_obey_the_limit_of_the_call():
    votes = torch.randn(2, 5, 3, 7, requires_grad=True)
    with keeping_last_steps(2):
        short = routelens.route(votes, iterations=4)
    whole = routelens.route(votes, iterations=4)
    assert_keeps_only_the_last(2, short, whole)
    gradients = [torch.autograd.grad(x.outputs.sum() + x.links[-1].square().sum(), votes)[0] for x in (short, whole)]
    assert torch.equal(*gradients)


@pytest.mark.parametrize("router", ["dynamic", "em"])
def test_a_compiled_layer_follows_the_limit(router):
    torch.compiler.reset()
    layer, poses = routelens.DenseCapsules(5, 4, 3, 7, routelens.Routing(router, 3)), torch.randn(2, 5, 4)
    couplings = torch.compile(lambda poses: layer(poses).couplings, fullgraph=True, backend="eager")
    with torch.no_grad():
        whole = couplings(poses)
        with keeping_last_steps(2):
            short = couplings(poses)
    assert short[0].isnan().all() and torch.equal(short[1:], whole[1:]) and whole.isfinite().all()


def test_limits_nest_and_a_senseless_one_is_refused():
    votes = torch.randn(2, 5, 3, 7)
    with keeping_last_steps(1):
        with keeping_last_steps(None):
            assert routelens.route(votes).couplings.isfinite().all()
        assert routelens.route(votes).links[1].isnan().all()
    assert forgotten(votes.double()).dtype == torch.float64
    with pytest.raises(routelens.InputError, match="at least 1"), keeping_last_steps(0):
        pass
