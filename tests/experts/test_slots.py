"""Slot Attention and Soft MoE, with weights set so that each slot takes one colour."""

import numpy as np
import pytest
import torch
from torch import nn

import routelens


class SlotAutoencoder(nn.Module):
    def __init__(self, class_token=False):
        super().__init__()
        self.start, self.class_token = nn.Parameter(torch.eye(3)), class_token

    def tokens(self, images):
        tokens = nn.functional.avg_pool2d(images.expand(-1, 3, -1, -1), 2).flatten(2).mT
        return torch.cat([tokens.mean(1, keepdim=True), tokens], 1) if self.class_token else tokens

    def forward(self, images):
        tokens, slots = self.tokens(images), self.start.expand(len(images), -1, -1)
        for _ in range(2):
            attention = (20 * slots @ tokens.mT).softmax(1)
            slots = (attention / attention.sum(-1, keepdim=True)) @ tokens
        return slots[..., None, None].expand(-1, -1, -1, *images.shape[2:]).amax(1), slots


class SoftMoE(SlotAutoencoder):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(3, 3) for _ in range(3))

    def forward(self, images):
        tokens = self.tokens(images)
        scores = tokens @ (20 * self.start)
        slots = scores.softmax(1).mT @ tokens
        return scores.softmax(2) @ torch.stack([expert(slots[:, n]) for n, expert in enumerate(self.experts)], 1)


def scenes():
    """Red on the left half. On the right, green above blue."""
    images = torch.zeros(2, 3, 8, 16)
    images[:, 0, :, :8] = images[:, 1, :4, 8:] = images[:, 2, 4:, 8:] = 1
    images[1] = images[1].flip(-1)
    return images


@pytest.mark.parametrize("model", [SlotAutoencoder(), SlotAutoencoder(class_token=True), SoftMoE()])
def test_each_mask_lies_on_its_colour(model):
    results = routelens.analyze(model, scenes(), "slots")
    expected = [[0.5, 0.25, 0.5], [0.25, 0.75, 0.25], [0.25, 0.75, 0.75]]
    expected += [[area, 1 - x, y] for area, x, y in expected]
    np.testing.assert_allclose(results["slots"].table[["won", "x", "y"]], expected, atol=1e-3)
    assert len(results.notes) == model.class_token
    tint = results["slots"].plot().axes[3].images[-1].get_array()[..., 3]  # over the first image, for slot 1
    np.testing.assert_allclose(tint / tint.max(), scenes()[0, 1, ::2, ::2], atol=1e-3)


def test_tokens_that_fill_no_grid_need_one_named():
    model = routelens.adapt(SlotAutoencoder(), prepare=lambda images: images[:, :, :6, :10])
    with pytest.raises(routelens.NotApplicable, match=r"15 tokens .* grid=ROWS,COLUMNS"):
        routelens.slots(model, scenes())
    assert routelens.slots(model, scenes(), grid=(3, 5), examples=1).won.tolist() == pytest.approx(
        [12 / 15, 2 / 15, 1 / 15]
    )


def test_an_autoencoder_is_judged_by_its_output():
    # Uniform links make every slot the mean colour, where the brightest of the slots was white.
    table = routelens.intervene(SlotAutoencoder(), scenes(), kinds="uniform")
    assert table.output_change.tolist() == pytest.approx([0, ((0.5**2 + 2 * 0.75**2) / 3) ** 0.5], abs=1e-4)


def test_the_report_puts_the_tokens_on_the_image_and_draws_no_parse_tree():
    report = routelens.build_report(SlotAutoencoder(class_token=True), scenes())
    [model], [answers] = report.surveys.values(), report.answers.values()
    [view] = model.explorer["examples"][0]["layers"]
    assert view["numbers"] == list(range(1, 33))
    middles = [[(row + 0.5) / 4, (column + 0.5) / 8] for row in range(4) for column in range(8)]
    np.testing.assert_allclose(view["places"], middles, atol=0.03)
    assert answers["Does this model need its routing?"].startswith("Cannot tell without labels: at 2 iterations")
    assert "parse_tree" not in model.results and not model.left_out.keys() & {"parse-tree", "mean-tree"}
    with pytest.raises(routelens.NotApplicable, match="routelens slots"):
        routelens.parse_tree(nn.Sequential(SoftMoE(), nn.Flatten()), scenes()[0])
