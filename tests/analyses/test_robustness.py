"""The changes against closed forms and scipy, and the attacks against Foolbox."""

import numpy as np
import pandas as pd
import pytest
import torch
import twins
from helpers import refusal, untrained
from scipy import ndimage
from torch import nn

import routelens
from routelens.analyses.robust.changes import CHANGES, directions


@pytest.fixture(scope="module")
def batch():
    images, labels = routelens.load_data("sample").take(np.arange(40))
    return images / 255, labels


def draws(count=8):
    return [np.random.default_rng(seed) for seed in range(count)]


def test_the_changes_do_what_they_say_on_images_that_are_not_square():
    images = torch.zeros(8, 1, 21, 31)
    images[..., 7:14, 12:19] = torch.rand(8, 1, 7, 7) + 0.01
    images = images.clamp_max(1)

    def changed(name, strength):
        return CHANGES[name].apply(images, strength, draws())

    for image, shifted, (right, down) in zip(images, changed("shift", 3), directions(draws()), strict=True):
        torch.testing.assert_close(shifted, image.roll((3 * down, 3 * right), (1, 2)), atol=1e-5, rtol=0)
    ways = {
        "rotation": (30, lambda x, sign: ndimage.rotate(x, 30 * sign, reshape=False, order=1)),
        "scale": (0.5, lambda x, sign: about_centre(x, np.eye(2) * 1.5**sign)),
        "shear": (0.4, lambda x, sign: about_centre(x, np.array([[1, 0], [0.4 * sign, 1]]))),
    }
    for name, (strength, by_scipy) in ways.items():
        found = zip(images[:, 0].numpy(), changed(name, strength)[:, 0].numpy(), strict=True)
        signs = [[x for x in (-1, 1) if np.allclose(ours, by_scipy(image, x), atol=1e-4)] for image, ours in found]
        assert all(signs) and {sign for [sign] in signs} == {-1, 1}, name
    grey = torch.full((8, 1, 20, 30), 0.5)
    assert (CHANGES["occlusion"].apply(grey, 0.25, draws()) == 0).float().mean((1, 2, 3)).tolist() == [0.25] * 8
    assert (CHANGES["noise"].apply(grey, 0.1, draws()) - grey).std().item() == pytest.approx(0.1, rel=0.05)


def about_centre(image, matrix):
    centre = (np.array(image.shape) - 1) / 2
    return ndimage.affine_transform(image, matrix, centre - matrix @ centre, order=1)


def test_the_attacks_agree_with_foolbox(checkpoint, batch):
    foolbox = pytest.importorskip("foolbox")
    model, radii = routelens.load(checkpoint), [0.02, 0.06, 0.12]
    table = routelens.robustness(model, batch, changes=["fgsm", "pgd"], strengths=radii, steps=5)
    theirs = {
        "fgsm": foolbox.attacks.FGSM(),
        "pgd": foolbox.attacks.LinfPGD(rel_stepsize=0.5, steps=5, random_start=False),
    }
    for links, iterations in [("routed", 3), ("uniform", 1)]:
        twin = twins.twin_of(model).eval()
        twin.classes.iterations = iterations
        for name, attack in theirs.items():
            fooled = attack(foolbox.PyTorchModel(twin, (0, 1), "cpu"), *batch, epsilons=radii)[2]
            ours = table[(table.change == name) & (table.links == links)].accuracy.tolist()
            assert ours[1:] == pytest.approx((~fooled).float().mean(1).tolist(), abs=1.01 / len(batch[1]))
            assert ours[-1] < ours[0] - 0.2


class Wavy(nn.Module):
    """It is right at 0.5, wrong at 0.6, and right again at 0.7, where a plain FGSM of radius 0.2 would land."""

    def forward(self, x):
        margin = torch.cos(10 * torch.pi * (x - 0.49)).flatten(1).mean(1)
        return torch.stack([margin, -margin], 1)


def test_a_stronger_attack_never_reports_a_higher_accuracy():
    batch = torch.full((2, 1, 2, 2), 0.5), torch.zeros(2, dtype=torch.long)
    assert Wavy()(batch[0] + 0.2).argmax(1).tolist() == [0, 0]
    table = routelens.robustness(Wavy(), batch, changes=["fgsm", "pgd"], strengths=[0.2, 0.01, 0.1])
    assert table.accuracy.tolist() == [1, 1, 0, 0] * 2 and set(table.links) == {"routed"}


class Pointwise(nn.Module):
    """Each pixel routes alone, so after any shift it has the parent that it had before."""

    def __init__(self):
        super().__init__()
        self.first, self.votes = nn.Conv2d(1, 8, 1), nn.Conv2d(8, 2 * 3 * 4, 1)

    def forward(self, images):
        votes = self.votes(torch.sin(9 * self.first(images))).permute(0, 2, 3, 1).unflatten(-1, (2, 3, 4))
        logits = torch.zeros_like(votes[..., 0])
        for _ in range(3):
            outputs = twins.squash((logits.softmax(-1)[..., None] * votes).sum(-3))
            logits = logits + (votes * outputs.unsqueeze(-3)).sum(-1)
        return outputs.norm(dim=-1).mean((1, 2))


class Shared(twins.Digits):
    """A dense layer in which an input's links follow from its pose alone."""

    def forward(self, poses):
        votes = torch.einsum("jdk,bik->bijd", self.weight[0], poses)
        return twins.squash(((9 * votes[..., 0]).softmax(2)[..., None] * votes).sum(1))


@pytest.mark.parametrize("layout", ["grid", "types last", "types first"])
def test_a_shift_moves_positions_with_it(layout):
    images = torch.zeros(8, 1, 28, 28)
    images[..., 4:24, 4:24] = torch.rand(8, 1, 20, 20)
    model = Pointwise() if layout == "grid" else twins.CapsNet(3)
    if layout != "grid":
        model.classes = Shared(3)
    if layout == "types first":
        model.classes.register_forward_pre_hook(
            lambda _, given: given[0].unflatten(1, (36, 8)).transpose(1, 2).flatten(1, 2)
        )
    table = routelens.robustness(model, (images, torch.arange(8) % 3), changes="shift", strengths=4)
    assert table.query("links == 'routed'").stability.tolist() == pytest.approx([1, 1], abs=0.01)
    with routelens.capture(model) as trace:
        model(torch.cat([images, images.roll(4, -1)]))
    before, after = next(iter(trace.values())).chosen_parents.chunk(2)
    assert (before == after).float().mean() < 0.9  # in place, the parents would seem to change


def test_sets_of_parts_get_the_changes_that_apply_to_them(capsys, checkpoint):
    data = routelens.load_data("scenes")
    model = routelens.build("scene-caps", routelens.Task(data.classes, data.stored.shape[1:], 1))
    batches = routelens.Batches(data, rows=range(4))
    assert set(routelens.robustness(model, batches, steps=1).change) == {"noise", "fgsm", "pgd"}
    with pytest.raises(routelens.NotApplicable, match="rotation needs images"):
        routelens.robustness(model, batches, changes="rotation")
    assert "did you mean 'pgd'" in refusal(capsys, "robustness", "--model", checkpoint, "--change", "pdg")
    assert "name the change" in refusal(capsys, "robustness", "--model", checkpoint, "--strength", 3)


def test_a_model_without_gradients_is_not_called_robust(batch):
    model = routelens.adapt(untrained("cnn1"), prepare=torch.Tensor.detach)
    with pytest.raises(routelens.NotApplicable, match="no gradient reaches"):
        routelens.robustness(model, batch, changes="fgsm")
    table = routelens.robustness(model, batch, changes="noise")
    assert routelens.plot_robustness(pd.concat([table.assign(model=name) for name in "ab"])).axes
