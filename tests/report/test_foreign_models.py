"""A CapsNet in plain PyTorch, with the weights of one of ours, must give the results that ours gives."""

import numpy as np
import pandas as pd
import pytest
import torch
from foreign import styles
from helpers import run_cli, sentence
from torch import nn

import routelens
from routelens.analyses.interventions import intervene
from routelens.analyses.measures import measures
from routelens.analyses.parse_tree import parse_tree
from routelens.report.build import build_report


def squash(vectors):
    squared = vectors.square().sum(-1, keepdim=True)
    return squared / (1 + squared) * vectors / squared.sqrt()  # NaN at zero, as in many a public model


class Digits(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(288, 10, 16, 8))

    def forward(self, poses):
        votes = torch.einsum("ijdk,bik->bjid", self.weight, poses)  # parents first, unlike ours
        logits = votes.new_zeros(votes.shape[:3])
        for _ in range(3):
            outputs = squash((logits.softmax(1)[..., None] * votes).sum(2))
            logits = logits + (votes * outputs[:, :, None]).sum(-1)
        return outputs


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 32, 9), nn.ReLU(), nn.Conv2d(32, 64, 9, 2))
        self.classes = Digits()

    def forward(self, images):
        return self.classes(squash(self.stem(images).permute(0, 2, 3, 1).reshape(-1, 288, 8))).norm(dim=-1)


@pytest.fixture(scope="module")
def twins(checkpoint):
    ours, theirs = routelens.load(checkpoint), Plain()
    theirs.load_state_dict(ours.state_dict())
    return ours, theirs


@pytest.fixture(scope="module")
def batches():
    data = routelens.load_data("sample")
    return [routelens.Batches(data, 5, np.arange(start, start + 10)) for start in (0, 10)]


def test_measures(twins, batches):
    pd.testing.assert_frame_equal(*(measures(model, batches[0]) for model in twins), atol=1e-3)


def test_interventions(twins, batches):
    kinds = ["uniform", "matched", "random", "frozen", "shuffled"]
    pd.testing.assert_frame_equal(*(intervene(model, *batches, kinds=kinds) for model in twins), atol=1e-4)


def test_scores_that_turn_nan_count_as_wrong():
    model = Digits()
    with torch.no_grad():
        model.weight[:, 0], model.weight[:, 1:] = 0.02, 0.01  # hardening leaves nine parents with no child
    table = intervene(model, [(torch.rand(2, 288, 8), torch.zeros(2, dtype=torch.long))], kinds="hardened")
    assert table[["accuracy", "not_finite"]].to_numpy().tolist() == [[1, 0], [0, 1]]


def test_parse_tree(twins, batches):
    image = next(iter(batches[0]))[0][0]
    ours, theirs = (parse_tree(model, image).table() for model in twins)
    columns = ["output", "input", "link", "support"]
    pd.testing.assert_frame_equal(ours[columns], theirs[columns], atol=1e-4)
    row, column = np.divmod(theirs.input // 8, 6)  # each input sees 17x17 pixels, 2 on from its neighbour
    assert ((2 * column <= theirs.x) & (theirs.x + theirs.width <= 2 * column + 17)).all()
    assert ((2 * row <= theirs.y) & (theirs.y + theirs.height <= 2 * row + 17)).all()


def test_the_report_shows_the_steps_of_a_fixed_loop_and_its_fault(twins, batches):
    report = build_report(twins[1], batches[0])
    assert "could not be set" in report.html
    assert "nan-at-zero" in report.findings["Plain"]["findings"]
    expected = routelens.entropy(twins[0], batches[0], "1..3")
    pd.testing.assert_frame_equal(report.surveys["Plain"].tables["entropy"], expected, atol=1e-5)


def test_the_report_command(twins, tmp_path):
    torch.save(twins[1].state_dict(), tmp_path / "state.pt")
    model = ("--model", f"{__file__}:Plain", "--weights", tmp_path / "state.pt")
    assert run_cli("report", *model, "--data", "sample", "--limit", 12, "--out", tmp_path) == 0
    assert "frozen" in pd.read_csv(tmp_path / "interventions.csv").intervention.tolist()
    assert (tmp_path / "parse_tree.json").exists()


@pytest.mark.parametrize("iters", ["1..3", "5"])
def test_the_entropy_sentence_is_of_the_model_as_it_is(iters):
    model, x = nn.Sequential(styles.Plain(iters=2, scale=1), styles.Plain(iters=3, scale=1)), torch.randn(6, 4, 4)
    said = build_report(model, x, iters=iters).findings["Sequential"]["entropy"]
    assert said == sentence("entropy", routelens.entropy(model, x))
