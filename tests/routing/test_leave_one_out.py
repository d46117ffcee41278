"""What docs/leave-one-out.md says of leave-one-out routing."""

import math
from itertools import product

import pytest
import torch
from torch.distributions import MultivariateNormal, Normal
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import routelens
from routelens.models.registry import ARCHITECTURES
from routelens.routing.parent_scores import mean_scores
from routelens.routing.planted import PlantedTask

RELEASED = ["dynamic", "em", "optim", "group", "attention", "sda", "sda-p1", "calibrated"]


def route(votes, iterations=4, **options):
    return routelens.route(votes, "leave-one-out", iterations, **options)


def standard_votes(*shape):
    votes = torch.randn(shape).double()
    return votes / votes.square().mean().sqrt()


def noise_shift(v, dim):
    return math.log(v / (1 - v) * 48 / dim**2)


def test_with_one_output_the_first_update_is_the_exact_posterior():
    """The sum over every set of members and every founder among them, with densities from torch.distributions."""
    inputs, dim, v, join, presence = 5, 2, 0.3, 0.4, -0.7
    votes = standard_votes(inputs, 1, dim)
    u = votes[:, 0]
    pair = MultivariateNormal(torch.zeros(2).double(), torch.tensor([[1, 1 - v], [1 - v, 1]]).double())
    pairs = torch.stack(torch.broadcast_tensors(u[:, None], u), -1)
    ratio = (pair.log_prob(pairs) - Normal(0, 1).log_prob(pairs).sum(-1)).sum(-1).exp()
    odds = math.exp(join) * ((inputs - 1) / 2 + 8) / (inputs + 8)  # the first links are all 1/2
    total, inside = 1.0, torch.zeros(inputs).double()
    for members in product([0, 1], repeat=inputs):
        chosen = [i for i in range(inputs) if members[i]]
        likelihood = sum(math.prod(ratio[k][i] for i in chosen if i != k) for k in chosen)
        weight = math.exp(presence) / inputs * odds ** len(chosen) * likelihood
        total, inside = total + weight, inside + weight * torch.tensor(members)
    result = route(votes, 2, noise_shift=noise_shift(v, dim), join_logit=join, presence_logit=presence)
    assert_close(result.links[1][:, 0], inside / total)


def test_the_evidence_compares_each_vote_with_the_pose_that_the_others_give():
    votes, v = standard_votes(6, 3, 4), 0.2
    result = route(votes, noise_shift=noise_shift(v, 4))
    links, evidence = result.links[-1], 0
    for i in range(6):
        others = links.index_fill(0, torch.tensor(i), 0).unsqueeze(-1)
        variance = 1 / (1 / (1 - v) + others.sum(0) / v)
        predicted = Normal(variance * (others * votes).sum(0) / v, (variance + v).sqrt())
        evidence += links[i] * (predicted.log_prob(votes[i]) - Normal(0, 1).log_prob(votes[i])).sum(-1)
    assert_close(result.logits, 4 * (evidence / 4).asinh())


@pytest.mark.parametrize("inputs", [7, 50])
@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_scaling_and_turning_the_votes_changes_no_link(inputs, scale):
    votes = PlantedTask(inputs=inputs).draw(3).votes.double()
    turn = torch.linalg.qr(torch.randn(4, 4).double()).Q
    plain, changed = route(votes), route(scale * votes @ turn)
    assert_close(changed.couplings, plain.couplings)
    assert_close(changed.outputs / scale, plain.outputs @ turn)
    assert_close(route(scale * votes.float()).couplings, plain.couplings.float(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("options", [{}, {"noise_shift": 0.0}])
def test_many_inputs_have_gradients_and_no_order(options):
    votes = PlantedTask(inputs=36, outputs=3, dim=2, shares=(1, 1)).draw(1).votes.double()
    order = torch.randperm(36)
    assert_close(route(votes[:, order], **options).couplings, route(votes, **options).couplings[:, :, order])
    assert torch.autograd.gradcheck(lambda x: route(x, 3, **options).logits, votes.requires_grad_(), fast_mode=True)


def test_an_input_of_activation_zero_does_not_count():
    votes = PlantedTask().draw(4).votes.double()
    padded = torch.cat([votes, 5 * torch.randn_like(votes[:, :6])], 1)
    result = route(padded, activations=(torch.arange(30) < 24).double().expand(4, 30))
    assert_close(result.couplings[:, :, :24], route(votes).couplings)


def test_clutter_is_left_without_a_parent():
    planted = PlantedTask(clutter=0.3, noise=0.1).draw(32)
    linked = route(planted.votes, 10).links[-1].sum(-1)
    assert linked[planted.parents >= 0].mean() > 0.95 and linked[planted.parents < 0].mean() < 0.4


def test_the_cost_is_linear_in_the_inputs():
    def cost(inputs):
        with FlopCounterMode(display=False) as counter:
            route(torch.randn(inputs, 4, 3))
        return counter.get_total_flops()

    assert 0 < cost(800) <= 8 * cost(100)


@pytest.mark.parametrize(
    "task",
    [
        PlantedTask(),
        PlantedTask(scale=1e-3, noise=0.5),
        PlantedTask(inputs=12, outputs=4, dim=8, shares=(1, 1), noise=0.6, scale=100),
        PlantedTask(inputs=200, outputs=8, shares=(1,) * 4),
    ],
)
def test_it_is_accurate_and_calibrated_on_gaussian_votes(task):
    planted = task.draw(800 // task.inputs)
    links = route(planted.votes, 100).links
    others = [mean_scores(routelens.route(planted.votes, name, 10).links[-1], planted.parents) for name in RELEASED]
    assert mean_scores(links[9], planted.parents)["brier"] < min(each["brier"] for each in others) / 2
    late = mean_scores(links[-1], planted.parents)
    assert abs(late["confidence"] - late["parent_accuracy"]) < 0.05


@pytest.mark.parametrize("arch", [name for name in ARCHITECTURES if "caps" in name and name != "scene-caps"])
def test_every_capsule_architecture_gets_finite_gradients(arch):
    options = {"stem": "two-layer", "capsule_layers": 2} if arch == "resnet34-caps" else {}
    task = routelens.Task(tuple("abc"), (1, 20, 20), 20)
    model = routelens.build(arch, task, routelens.Routing("leave-one-out"), **options)
    torch.nn.functional.cross_entropy(model(torch.rand(2, 1, 20, 20)), torch.tensor([0, 1])).backward()
    first = next(model.stem.parameters()).grad
    assert first.abs().max() > 0 and all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)
