"""The three answers, on models for which the right answer is known."""

import pandas as pd
import pytest
import torch
from torch import nn

from routelens.report.answers import FAULTY, NEEDED, RIGHT, _by_accuracy
from routelens.report.build import report_on


class Sorter(nn.Module):
    """Routing sends a child to the parent that its first features name. With `pull`, its votes favour that one too."""

    def __init__(self, pull, axis=-1):
        super().__init__()
        self.pull, self.axis, self.iters = pull, axis, 2

    def forward(self, x):
        votes = x[:, :, None, 3:].expand(-1, -1, 3, -1) * (1 + self.pull * x[..., :3, None])
        logits = torch.zeros_like(votes[..., 0])
        for _ in range(self.iters):
            outputs = (logits.softmax(self.axis)[..., None] * votes).sum(1)
            logits = logits + 9 * x[..., :3] + 1e-3 * (votes * outputs[:, None]).sum(-1)
        return outputs.sum(-1) + 1e-3 * torch.arange(3)


def answers(model, examples=150, labels_moved=0, parents_moved=None):
    labels = torch.arange(examples) % 3
    parents = labels[:, None].repeat(1, 5)
    parents[:, 0] = (labels + 1) % 3
    batch = {"x": torch.cat([torch.eye(3)[parents], 1 + torch.rand(examples, 5, 2)], -1)}
    batch |= {} if labels_moved is None else {"labels": (labels + labels_moved) % 3}
    batch |= {} if parents_moved is None else {"parents": (parents + parents_moved) % 3}
    found = report_on(model, batch, iters="1,5").answers
    assert all("2 iterations" in each.sentence for each in found.values())  # its own count, and not the sweep's last
    return {question: each.sentence for question, each in found.items()}


def test_a_model_that_needs_its_routing_and_finds_the_truth():
    said = answers(Sorter(pull=0), parents_moved=0)
    assert said[NEEDED].startswith("Yes: at 2 iterations it gets 100.0% of the examples right, and 33.3% with")
    assert said[RIGHT].startswith("Yes: at 2 iterations, 100.0% of") and "33.3%" in said[RIGHT]
    assert said[FAULTY].startswith("No fault")


def test_a_model_whose_votes_decide_alone_and_whose_links_are_wrong():
    said = answers(Sorter(pull=1), parents_moved=1)
    assert said[NEEDED].startswith("Hardly") and said[RIGHT].startswith("No: at 2 iterations, 0.0% of")


@pytest.mark.parametrize(
    ("uniform", "frozen", "verdict"),
    [(0.03, 0, "No,"), (-0.005, 0, "Hardly"), (-0.02, 0, "Only a little"), (-0.3, 0, "Perhaps"), (-0.3, -0.3, "Yes")],
)
def test_the_verdict_follows_the_size_of_the_loss_and_the_control(uniform, frozen, verdict):
    change = pd.Series({"uniform": uniform, "frozen": frozen})
    rows = {"change": change, "change_low": change - 0.01, "change_high": change + 0.01, "accuracy": 0.9 + change}
    assert _by_accuracy(pd.DataFrame(rows | {"accuracy_before": 0.9}), "uniform", "", "").startswith(verdict)


def test_a_fault_is_named():
    assert "Yes: at 2 iterations" in (said := answers(Sorter(pull=1, axis=1))[FAULTY]) and "softmax-axis" in said


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"labels_moved": 1}, "better than guessing"), ({"labels_moved": None}, "labels"), ({"examples": 6}, "only 6")],
)
def test_what_the_evidence_cannot_give_is_not_answered(options, reason):
    said = answers(Sorter(pull=1), **options)
    assert said[NEEDED].startswith("Cannot tell") and reason in said[NEEDED]
    assert said[RIGHT].startswith("Cannot tell")
