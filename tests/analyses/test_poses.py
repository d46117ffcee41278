"""Poses and votes in a trace, and what a decoder draws from them."""

import numpy as np
import pytest
import torch
import twins
from foreign import styles
from helpers import refusal, run_cli, untrained
from torch import nn
from torch.nn.functional import one_hot

import routelens


def test_a_users_model_shows_the_poses_and_votes_of_a_built_in_one(checkpoint, tmp_path):
    network, images = routelens.load(checkpoint), routelens.load_data("sample").take(np.arange(3))[0] / 255
    with torch.no_grad():
        result = network.run(images).routed["classes"]
    for model in (network, twins.twin_of(network)):
        with routelens.capture(model, poses=True, votes=True) as trace:
            model(images)
        [saved] = routelens.record(model, images, tmp_path / "trace.npz", poses=True, votes=True)
        for layer in (trace["classes"], saved.trace["classes"]):
            torch.testing.assert_close((layer.poses, layer.votes), (result.outputs, result.votes.tensor))
        with routelens.capture(model) as trace:
            model(images)
        assert trace["classes"].poses is trace["classes"].votes is None


@pytest.mark.parametrize("style", ["Plain", "OutputsFirst", "Prior", "Repeated", "Folded", "Convolutional"])
def test_the_poses_are_the_squashed_sum_of_the_votes_in_any_layout(style):
    model = getattr(styles, style)()
    with routelens.capture(model, poses=True, votes=True) as trace:
        model(torch.randn(3, styles.N, styles.N))
    for layer in trace.values():
        sums = (layer.links[-1].unsqueeze(-1) * layer.votes).sum(-3)
        torch.testing.assert_close(layer.poses, twins.squash(sums), atol=1e-4, rtol=1e-3)


class WithDecoder(twins.CapsNet):
    def __init__(self, network):
        super().__init__()
        self.stem.load_state_dict(network.stem.state_dict()), self.classes.load_state_dict(network.classes.state_dict())
        self.decoder = nn.Sequential(*network.decoder.layers)


def test_reconstructions_and_the_sheet_of_pose_dimensions(checkpoint, tmp_path, capsys):
    network, images = untrained("capsnet-small", decoder=True), torch.rand(5, 1, 28, 28)
    with torch.no_grad():
        poses = network.run(images).routed["classes"].outputs
        masked = poses * one_hot(winners := poses.norm(dim=-1).argmax(-1), 10).unsqueeze(-1)
        expected = network.decoder.layers(masked.flatten(1)).view_as(images)
        masked[2, winners[2], 7] += 0.25
        varied = network.decoder.layers(masked[2].flatten()).view(1, 28, 28)
    for model in (network, WithDecoder(network)):
        torch.testing.assert_close(routelens.reconstruct(model, images), expected)
        result = routelens.analyze(model, images.split(2), "reconstructions", example=2)["reconstructions"]
        assert result.table.squared_error.item() == pytest.approx((expected - images).square().mean().item())
        torch.testing.assert_close(result.parts[None, None].sheet[7, -1], varied)
    with pytest.raises(routelens.NotApplicable, match="the images are normalised"):
        routelens.analyze(WithDecoder(network), (images - 0.5) / 0.2, "reconstructions")
    routelens.save(network, tmp_path / "decoding.pt")
    given = ["--data", "sample", "--limit", 3, "--out", tmp_path]
    assert run_cli("reconstructions", "--model", tmp_path / "decoding.pt", *given) == 0
    assert "has no decoder" in refusal(capsys, "reconstructions", "--model", checkpoint, *given)
