"""The overconfidence of links, and the choices of head that it depends on."""

import pytest
import torch
from helpers import untrained

import routelens

BATCH = torch.rand(6, 1, 8, 8, generator=torch.Generator().manual_seed(0)), torch.arange(6)


def measured(model):
    return routelens.analyze(model, BATCH, "link-overconfidence")["link-overconfidence"].table.iloc[0]


@pytest.mark.parametrize("router", ["dynamic", "em", "attention"])
@pytest.mark.parametrize("size", [0.1, 0.3, 1.0])
def test_uniform_links_of_any_size_are_not_overconfident(router, size):
    model = untrained("resnet34-caps", router, size=8, stem="small")
    with routelens.rerouted(model, links="uniform", link_scale=size):
        assert measured(model).overconfidence == pytest.approx(0, abs=1e-7)


def test_links_that_all_go_to_one_class():
    model = untrained("resnet34-caps", size=8, stem="small")
    with routelens.editing(model, lambda name, step, links: torch.eye(10)[2].expand_as(links)):
        assert measured(model)[["confidence", "to_true_class"]].tolist() == pytest.approx([1, 1 / 6])


def test_the_open_choices_of_the_head_are_kept_by_a_checkpoint(tmp_path):
    routelens.save(untrained("resnet34-caps", size=8, stem="small", unsquashed=True, weight_std=2.0), tmp_path / "m.pt")
    model = routelens.load(tmp_path / "m.pt").train()
    assert model.classes.weight.std().item() == pytest.approx(2, rel=0.02)
    assert model.stem(model.prepare(BATCH[0])).outputs.norm(dim=-1).max() > 1
