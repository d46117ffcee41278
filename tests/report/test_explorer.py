"""Where the explorer puts each child, against the geometry of the model."""

import gzip
from base64 import b64decode

import numpy as np
import pytest
import torch
from helpers import untrained
from torch import nn

import routelens
from routelens.report.explorer import examples
from routelens.report.explorer.examples import Explorer


def explored(model, batches, counts=(2,), **options):
    explorer = Explorer(list(counts), None, **options)
    routelens.analyze(model, batches, {"sweep": explorer, "own": explorer}, {"sweep": counts})
    return explorer.page_data()


class Patches(nn.Module):
    """A user's own model, with 3 types on a grid of 4 by 6 patches, numbered in any `order` of (type, row, column)."""

    def __init__(self, order):
        super().__init__()
        self.order, self.iters = order, 2
        self.stem, self.weight = nn.Conv2d(1, 12, 4, 4), nn.Parameter(torch.randn(72, 5, 4, 4))

    def forward(self, images):
        poses = self.stem(images).unflatten(1, (4, 3)).permute(0, *(2 + axis for axis in self.order), 1).flatten(1, 3)
        votes = torch.einsum("ijdk,bik->bijd", self.weight, poses)
        logits = torch.zeros_like(votes[..., 0])
        for _ in range(self.iters):
            outputs = (logits.softmax(-1)[..., None] * votes).sum(1).tanh()
            logits = logits + (votes * outputs[:, None]).sum(-1)
        return outputs.norm(dim=-1)


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 2, 0), (0, 2, 1)])
def test_a_users_children_lie_on_their_patches_however_they_are_numbered(order):
    [view] = explored(Patches(order), torch.rand(3, 1, 16, 24))["examples"][0]["layers"]
    _, rows, columns = (each.transpose(order).ravel() for each in np.indices((3, 4, 6)))
    np.testing.assert_allclose(view["places"], np.stack([(rows + 0.5) / 4, (columns + 0.5) / 6], 1), atol=0.04)


def test_a_capsnets_children_lie_at_the_middles_of_their_receptive_fields(checkpoint):
    [view] = explored(routelens.load(checkpoint), torch.rand(2, 1, 28, 28))["examples"][0]["layers"]
    cells = np.stack(np.divmod(np.arange(288) // 8, 6), 1)  # each sees 17 pixels, 2 on from its neighbour
    np.testing.assert_allclose(28 * np.array(view["places"]), 2 * cells + 8.5, atol=1.5)


def test_children_that_see_the_whole_image_are_given_no_place():
    page = explored(untrained("face-caps2", size=40, classes=2), torch.rand(2, 1, 40, 40))
    first, *_, last = page["examples"][0]["layers"]
    assert (first["layout"], last["layout"]) == ("grid", "list")


def test_a_scene_shows_its_true_parents_beside_the_mean_for_each_kind_of_part():
    data = routelens.load_data("scenes")
    rows = np.flatnonzero((data.labels == data.labels[0]).all(1))[:4]
    task = routelens.Task(data.classes, data.images.shape[1:], data.images.shape[-1])
    model = routelens.build("scene-caps", task, routelens.Routing("dynamic", 2))
    page = explored(model, routelens.Batches(data, 3, rows))
    [view] = page["examples"][0]["layers"]
    assert view["truth"] == data.parents["parents"][0].tolist() and page["layers"][0]["parents"] == list("ABCDEFGH")
    with torch.no_grad(), routelens.capture(model) as trace:
        model(parts := torch.from_numpy(data.images[rows]))
    kinds, links = parts[..., 4:].argmax(-1), trace["objects"].links[-1]
    expected = [links[1:][kinds[1:] == kind].mean(0).max() for kind in kinds[0]]
    strongest = np.frombuffer(gzip.decompress(b64decode(view["links"])), "<u2").reshape(2, 2, 16, 2)[1, 1, :, 0]
    np.testing.assert_allclose(strongest / 1000, expected, atol=1e-3)


def test_a_further_image_comes_first_and_the_page_keeps_to_its_size(monkeypatch):
    monkeypatch.setattr(examples, "MOST_BYTES", 1)
    model, batch = untrained("capsnet-small", size=18, classes=2), (torch.rand(6, 1, 18, 18), torch.arange(6) % 2)
    first, second = explored(model, batch, images={"mine": torch.rand(1, 18, 18)}, label=1)["examples"]
    assert [(each["title"], each["label"], each["others"]) for each in (first, second)] == [
        ("mine", "1", 3),
        ("image 0", "0", 2),
    ]
