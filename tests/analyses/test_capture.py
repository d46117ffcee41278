import pytest
import torch
from helpers import untrained
from torch.testing import assert_close

import routelens


def hooks_of(model):
    return sum(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.modules())


@pytest.mark.parametrize("arch", ["capsnet-small", "caps1"])
def test_capturing_changes_no_output_or_gradient(arch):
    model, images = untrained(arch), torch.rand(4, 1, 28, 28)

    def outputs_and_gradients():
        scores = model(images)
        return scores, torch.autograd.grad(scores.square().sum(), list(model.parameters()))

    plain = outputs_and_gradients()
    with routelens.capture(model) as trace:
        watched = outputs_and_gradients()
    assert_close(watched, plain, rtol=0, atol=0)
    assert not trace["classes"].couplings.requires_grad
    assert hooks_of(model) == 0


def test_the_trace_holds_the_links_that_were_used():
    model, images = untrained("capsnet-small"), torch.rand(2, 1, 28, 28)
    with routelens.capture(model) as trace:
        scores = model(images)
    votes = model.run(images).routed["classes"].votes.tensor
    by_hand = routelens.squash((trace["classes"].couplings[-1].unsqueeze(-1) * votes).sum(1)).norm(dim=-1)
    assert_close(by_hand, scores)


def test_an_error_leaves_no_hook():
    model = untrained("caps1")
    with pytest.raises(routelens.InputError), routelens.capture(model):
        model(torch.rand(2, 3, 5, 5))
    assert hooks_of(model) == 0
