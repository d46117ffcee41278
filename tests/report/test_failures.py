"""A report on a plain mixture over patches, and what is left of it when a part fails."""

import pandas as pd
import pytest
import torch
from matplotlib.text import Text
from torch import nn

import routelens
from routelens.analyses.entropy import Entropy
from routelens.analyses.experts import Experts
from routelens.analyses.measures import Measures
from routelens.report.explorer.examples import Explorer


class PatchMixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.gate, self.head = nn.Conv2d(1, 8, 4, 4), nn.Linear(8, 4), nn.Linear(8, 3)
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

    def forward(self, images):
        tokens = self.embed(images).flatten(2).mT.reshape(-1, 8)
        weights, chosen = self.gate(tokens).softmax(-1).topk(2, -1)
        mixed = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows, ranks = torch.where(chosen == number)
            mixed.index_add_(0, rows, weights[rows, ranks, None] * expert(tokens[rows]))
        return self.head(mixed.view(len(images), -1, 8).mean(1))


def examples(count=6, classes=3):
    return [(torch.rand(count, 1, 16, 16), torch.arange(count) % classes)]


def words_on(figure):
    return [each.get_text() for each in figure.findobj(Text)]


def test_a_sparse_mixture_over_patches_gets_its_whole_report():
    model = PatchMixture()
    assert routelens.parse_tree(model, torch.rand(1, 16, 16)).root["children"]
    [survey] = routelens.build_report(model, examples()).surveys.values()
    assert not any("failed" in each for each in survey.remarks)
    assert survey.explorer["examples"][0]["layers"][0]["layout"] == "grid"
    for answer in survey.answers.values():
        assert not any(each in answer.sentence for each in ("iteration", "  ", " ,", " ."))


@pytest.mark.parametrize("explorers_step", ["update", "page_data"])
def test_a_part_that_fails_costs_only_itself(explorers_step, monkeypatch, tmp_path):
    def broken(*_):
        raise routelens.InputError("out of order") if explorers_step == "update" else KeyError("out of order")

    for part, step in [(Explorer, explorers_step), (Measures, "update"), (Entropy, "summary"), (Experts, "plot")]:
        monkeypatch.setattr(part, step, broken)
    report = routelens.build_report(PatchMixture(), examples())
    report.write(tmp_path)
    left_out = report.surveys["PatchMixture"].left_out
    failed = {name for name, why in left_out.items() if "out of order" in why}
    assert failed == {"the explorer", "measures", "entropy", "entropy_own", "the figure of experts"}
    page = (tmp_path / "report.html").read_text()
    assert all(name in page.partition('id="notes"')[2] for name in failed) and 'id="experts"' in page
    assert (tmp_path / "experts.csv").exists() and (tmp_path / "interventions.png").exists()


@pytest.mark.parametrize(("classes", "drawn"), [(10, 10), (14, 12)])
def test_the_load_figure_shows_every_group_or_says_so(classes, drawn):
    words = words_on(routelens.plot_experts(routelens.experts(PatchMixture(), examples(14, classes), by="label")))
    assert sum(each.startswith("label ") for each in words) == drawn
    assert (f"Only the 12 largest of {classes} groups are drawn." in words) == (drawn < classes)


def test_the_interventions_figure_says_that_it_leaves_out_layers():
    table = routelens.intervene(PatchMixture(), examples(), kinds="random")
    deep = pd.concat(table.assign(layer=name, change=-n / 99) for n, name in enumerate(["all", *"abcdefghijklmno"]))
    assert "Only the 13 of 15 layers that matter most are drawn." in words_on(routelens.plot_interventions(deep))


def test_a_misspelt_grouping_is_refused():
    with pytest.raises(routelens.InputError, match="did you mean 'label'"):
        routelens.build_report(PatchMixture(), examples(), by="labl")
