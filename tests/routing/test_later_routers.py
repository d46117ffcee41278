"""Self-routing, inverted attention, variational Bayes and Sinkhorn, against their definitions."""

import math

import pytest
import torch
from torch.distributions import Dirichlet
from torch.testing import assert_close

from routelens import ConvCapsules, DenseCapsules, InputError, Routing, route


def test_self_routing_by_hand():
    layer = DenseCapsules(2, 1, 2, 1, Routing("self-routing", iterations=4))
    layer.weight.data = torch.tensor([[1.0, 2.0], [3.0, 4.0]]).view(2, 2, 1, 1)
    layer.learned.weight.data[0, 0] = math.log(3)  # the first input's links are 3/4 and 1/4
    layer.learned.bias.data[1, 1] = math.log(4)  # the second's are 1/5 and 4/5
    result = layer(torch.ones(1, 2, 1), torch.tensor([[0.4, 1.0]]))
    assert_close(result.couplings, torch.tensor([[0.75, 0.25], [0.2, 0.8]]).expand(4, 1, 2, 2))
    assert_close(result.activations, torch.tensor([[0.5, 0.9]]) / 1.4)
    assert_close(result.outputs.flatten(), torch.tensor([(0.3 * 1 + 0.2 * 3) / 0.5, (0.1 * 2 + 0.8 * 4) / 0.9]))


def test_self_routing_has_weights_for_each_type_at_every_position():
    layer = DenseCapsules(3, 4, 5, 2, "self-routing")
    torch.nn.init.normal_(layer.learned.weight)
    poses = torch.randn(2, 7, 3, 4)
    assert_close(layer(poses).links[0], torch.cat([layer(each).links[0] for each in poses.unbind(1)], 1))


def test_a_convolutional_layer_gives_the_mean_pose_of_each_window():
    layer = ConvCapsules(4, 5, kernel=3, stride=2, padding=1, routing="self-routing")
    torch.nn.init.normal_(layer.learned.weight)
    poses = torch.randn(2, 6, 6, 3, 4)
    means = poses[:, 1:4, 3:6].mean((1, 2))
    assert_close(layer(poses).links[0][:, 1, 2], (means @ layer.learned.weight[0].T).softmax(-1))


def test_inverted_attention_by_hand():
    """In two dimensions, layer norm leaves (1, -1) or (-1, 1)."""
    votes = torch.tensor([[[30.0, 0.0], [0.0, 20.0]], [[0.0, 1.0], [0.0, 2.0]]])
    result = route(votes, "inverted-attention", 3)
    assert_close(result.outputs, torch.tensor([[1.0, -1.0], [-1.0, 1.0]]))
    expected = (torch.tensor([[30.0, 20.0], [-1.0, 2.0]]) / math.sqrt(2)).softmax(-1)
    assert_close(result.couplings[1:], expected.expand(2, 2, 2))  # the logits do not add up


def test_variational_bayes_takes_expectations_under_the_conjugate_posterior():
    """Bishop's equations 10.46 and 10.58 to 10.63, with the expectations taken by sampling. One dimension."""
    votes = torch.tensor([[0.5, -1.0], [1.0, 2.0], [0.2, -0.5]]).double()
    activations = torch.tensor([1.0, 0.5, 0.8]).double()
    weights = activations[:, None] / 2
    count = weights.sum(0).expand(2)
    mean = (weights * votes).sum(0) / count
    scatter = 1 + (weights * (votes - mean) ** 2).sum(0) + count / (1 + count) * mean**2
    precisions = torch.distributions.Gamma((2 + count) / 2, scatter / 2).sample((200_000,))
    poses = count * mean / (1 + count) + torch.randn_like(precisions) / ((1 + count) * precisions).sqrt()
    shares = Dirichlet(1 + count).sample((200_000,))
    log_joint = shares.log() + precisions.log() / 2 - precisions * (votes[:, None] - poses) ** 2 / 2
    result = route(votes.unsqueeze(-1), "variational-bayes", 2, activations=activations)
    assert_close(result.parents[0].poses.squeeze(-1), count * mean / (1 + count))
    assert_close(result.links[1], log_joint.mean(1).softmax(-1), atol=0.004, rtol=0)


def test_sinkhorn_scales_the_rows_and_columns_of_dynamic_routing():
    """Only one matrix diag(α) K diag(β) has these sums."""
    votes = torch.randn(12, 4, 3).double()
    links = route(votes, "sinkhorn", 2, rounds=300, temperature=0.5).links[1]
    assert_close(links.sum(-1), torch.ones(12).double())
    assert_close(links.sum(-2), torch.full((4,), 3.0).double())
    scaling = links.log() - 2 * route(votes, "dynamic", 2).links[1].log()
    assert_close(scaling, scaling[:, :1] + scaling[:1] - scaling[0, 0])


@pytest.mark.parametrize(
    ("router", "option", "value"),
    [
        ("sinkhorn", "temperature", 0),
        ("sinkhorn", "rounds", 2.5),
        ("variational-bayes", "prior_scatter", -1),
        ("leave-one-out", "noise_shift", "low"),
        ("leave-one-out", "join_logit", math.nan),
    ],
)
def test_a_bad_option_is_named(router, option, value):
    with pytest.raises(InputError, match=option):
        Routing(router, options={option: value})
