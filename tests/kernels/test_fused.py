"""The fused kernels of both backends against the loop in float64."""

import pytest
import torch
from torch.testing import assert_close

import routelens
from routelens.kernels import switch
from routelens.routing.fused import FusedResult
from routelens.routing.fused_check import compare
from routelens.routing.kernels import jit, trust
from routelens.routing.kernels.form import Form

TOLERANCE = 1e-5
FORMS = [
    Form(5, 3, 7),
    Form(1, 1, 1),
    Form(16, 8, 16, normalised=True),
    Form(7, 17, 3, normalised=True, selu=True),
    Form(6, 5, 12, "optim"),
    Form(9, 2, 16, "attention"),
    Form(3, 6, 5, "attention", normalised=True, started=True),
    Form(2, 23, 12),  # The CPU takes these outputs in two blocks.
    # These are too many for Triton to hold, so it streams them.
    Form(131, 10, 16, normalised=True, selu=True),
    Form(70, 9, 11, "attention", started=True),
]


def close(found, expected, tolerance=TOLERANCE):
    assert_close(found.double(), expected, rtol=0, atol=tolerance * float(expected.detach().abs().max()) + 1e-12)


def leaf(*shape, device="cpu"):
    return (0.4 * torch.randn(shape)).to(device).requires_grad_()


def loss_of(result):
    return result.outputs.sin().sum() + result.entropy.square().sum()


@pytest.mark.parametrize("form", FORMS, ids=lambda form: "-".join(map(str, form[:4])))
@pytest.mark.parametrize("iterations", [1, 3])
def test_results_and_gradients_match_the_loop(device, form, iterations):
    compare(device, form, torch.float32, True, iterations, TOLERANCE)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_votes_are_routed_in_float32(device, dtype):
    compare(device, FORMS[3], dtype, True, 2, TOLERANCE)


LAYOUTS = {
    "no batch": lambda votes: votes[0, 0],
    "inputs outermost": lambda votes: votes.movedim(2, 0).contiguous().movedim(0, 2),
    "positions innermost": lambda votes: votes.movedim(1, -1).contiguous().movedim(-1, 1),
    "gaps": lambda votes: votes[:, ::2],
    "broadcast": lambda votes: votes[:1].expand(2, -1, -1, -1, -1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_memory_layout_at_ten_iterations(device, layout):
    votes = leaf(2, 3, 5, 3, 7, device=device)
    ours, loop = (routelens.route(LAYOUTS[layout](each), iterations=10) for each in (votes, votes.double()))
    assert isinstance(ours, FusedResult) and not isinstance(loop, FusedResult)
    close(ours.outputs, loop.outputs)
    close(*(torch.autograd.grad(loss_of(each), votes)[0].double() for each in (ours, loop)))


@pytest.mark.parametrize("router", ["dynamic", "optim", "attention"])
def test_positions_in_whole_and_partial_groups(router):
    """A chunk has 4 or 5 positions here, and a group up to 3."""
    votes = leaf(7, 83, 32, 5, 16)
    ours, loop = (routelens.route(0.3 * each, router, 4) for each in (votes, votes.double()))
    close(*(torch.autograd.grad(loss_of(each), votes)[0].double() for each in (ours, loop)))
    with torch.no_grad():
        close(ours.couplings, loop.couplings)


def test_more_positions_than_workers(device):
    """Each worker then reuses its scratch, and sums the norm's gradient over several positions."""
    layer = routelens.ConvCapsules(2, 3, 1, dim=2, routing=routelens.Routing(iterations=2)).to(device)
    poses = leaf(1, 7, 5 if device.type == "cpu" else 1001, 2, 2, device=device)
    with torch.backends.cudnn.flags(allow_tf32=False):
        ours = torch.autograd.grad(loss_of(layer(poses)), [poses, *layer.norm.parameters()])
    expected = torch.autograd.grad(loss_of(layer.double()(poses.double())), [poses, *layer.norm.parameters()])
    for found, right in zip(ours, expected, strict=True):
        close(found, right.double(), 1e-4)


@pytest.mark.parametrize("router", ["dynamic", "optim", "attention"])
@pytest.mark.parametrize("scale", [0.0, 1e4])
def test_zero_and_huge_votes_stay_finite(device, router, scale):
    votes = (scale * torch.randn(2, 5, 3, 7, device=device)).requires_grad_()
    ours, loop = (routelens.route(each, router) for each in (votes, votes.double()))
    close(ours.outputs, loop.outputs)
    close(ours.entropy + 1, loop.entropy + 1)
    assert torch.autograd.grad(loss_of(ours), votes)[0].isfinite().all()


def test_a_nan_shows_and_stays_at_its_position(device):
    votes = torch.randn(2, 5, 3, 7, device=device)
    votes[1, 2, 0, 0] = torch.nan
    result = routelens.route(votes)
    assert result.outputs[0].isfinite().all() and result.outputs[1].isnan().all() and result.links[-1][1].isnan().all()


def test_recording_changes_no_bit_and_every_step_is_a_shorter_run(device):
    votes = leaf(2, 5, 3, 7, device=device)
    trained, recorded = routelens.route(votes, iterations=4), routelens.route(votes.detach(), iterations=4)
    assert torch.equal(trained.outputs, recorded.outputs)
    with torch.no_grad():
        assert torch.equal(trained.couplings, recorded.couplings)
    shorter = routelens.route(votes.detach(), iterations=2)
    assert torch.equal(recorded.after(2).couplings, shorter.couplings)
    close(recorded.after(2).outputs, shorter.outputs.double(), 1e-6)


def test_links_and_earlier_outputs_have_gradients_even_after_a_look_without():
    votes = leaf(2, 5, 3, 7)
    results = [routelens.route(each) for each in (votes, votes.double())]
    with torch.no_grad():
        close(results[0].couplings, results[1].couplings)
        close(results[0].votes.tensor, results[1].votes.tensor)
    losses = [each.couplings.square().sum() + each.after(2).outputs.sum() + each.vote_sums.sum() for each in results]
    close(*(torch.autograd.grad(loss, votes)[0].double() for loss in losses))


def test_links_are_not_recovered_from_votes_that_have_changed():
    votes = leaf(2, 5, 3, 7)
    result = routelens.route(votes)
    votes.detach().mul_(2)
    with pytest.raises(routelens.InputError, match="changed in place"):
        result.couplings.sum()


def test_uniform_links_are_one_fused_iteration():
    votes = torch.randn(2, 5, 3, 7)
    ours, loop = (routelens.route(each, "uniform", 3) for each in (votes, votes.double()))
    assert isinstance(ours, FusedResult)
    for name in ("outputs", "couplings", "entropy"):
        close(getattr(ours, name), getattr(loop, name))


@pytest.mark.parametrize(
    "options",
    [
        {"edit": lambda links, step: links.flip(-1)},
        {"detach_links": True},
        {"links": "uniform", "link_scale": 1.0},
        {"router": "optim", "inverse_temperature": torch.tensor(2.0)},
    ],
    ids=lambda options: list(options)[-1],
)
def test_what_the_kernels_cannot_take_goes_to_the_loop(options):
    votes = leaf(2, 5, 3, 7)
    ours, loop = (routelens.route(each, **options) for each in (votes, votes.double()))
    assert not isinstance(ours, FusedResult)
    close(*(torch.autograd.grad(loss_of(each), votes)[0].double() for each in (ours, loop)))


@pytest.mark.parametrize("router", ["dynamic", "em", "sda"])
def test_second_derivatives(router):
    def curvature(votes):
        (slope,) = torch.autograd.grad(loss_of(routelens.route(votes, router)), votes, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), votes)[0]

    votes = leaf(2, 5, 3, 7)
    close(curvature(votes), curvature(votes.double()), 1e-3)


def test_function_transforms_use_the_loop():
    votes = leaf(4, 5, 3, 7)
    each_image = torch.func.vmap(torch.func.grad(lambda one: loss_of(routelens.route(one))))(votes)
    close(torch.autograd.grad(loss_of(routelens.route(votes)), votes)[0], each_image.double())


def test_the_number_of_threads_changes_no_bit():
    layer, poses, before = routelens.ConvCapsules(2, 3, 1, dim=2).eval(), leaf(8, 9, 9, 2, 2), torch.get_num_threads()
    gradients = []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            gradients.append(torch.autograd.grad(loss_of(layer(poses)), list(layer.norm.parameters())))
    finally:
        torch.set_num_threads(before)
    assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.parametrize(("router", "option"), [("optim", "inverse_temperature"), ("calibrated", "entropy")])
def test_a_new_temperature_needs_no_compilation_and_no_check(router, option):
    votes, work_done = leaf(1024, 4, 4, 3), []
    for value in torch.linspace(0.3, 0.9, 30).tolist():
        ours = routelens.route(votes, router, **{option: value})
        with switch.kernels(False):
            close(ours.outputs, routelens.route(votes, router, **{option: value}).outputs.double(), 1e-3)
        loss_of(ours).backward()
        work_done.append((jit._compiled.cache_info().misses, len(trust._verdicts)))
    assert len(set(work_done)) == 1 and min(work_done[0]) > 0


@pytest.mark.parametrize("value", [0, 0.3, 4, -1.5])
def test_the_kernels_read_optims_temperature_as_they_run(device, value):
    votes = leaf(2, 5, 3, 7, device=device)
    ours, loop = (routelens.route(each, "optim", inverse_temperature=value) for each in (votes, votes.double()))
    assert isinstance(ours, FusedResult)
    close(ours.outputs, loop.outputs)
    close(*(torch.autograd.grad(loss_of(each), votes)[0].double() for each in (ours, loop)))


def test_the_switch_and_an_empty_batch_use_the_loop():
    with switch.kernels(False):
        assert not isinstance(routelens.route(torch.randn(2, 5, 3, 7)), FusedResult)
    assert routelens.route(torch.randn(0, 5, 3, 7)).outputs.shape == (0, 3, 7)
