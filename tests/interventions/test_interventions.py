import numpy as np
import pandas as pd
import pytest
import torch
from helpers import captured, refusal, run_cli, sentence, untrained
from scipy.stats import multinomial
from torch import nn

import routelens
from routelens.analyses.interventions import KINDS, intervene, intervene_by_image, paired_interval
from routelens.analyses.links.replacing import hardened
from routelens.cli.subject import open_subject
from routelens.models import CapsuleLayer
from routelens.routing import ROUTERS


class GivenVotes(CapsuleLayer):
    """Its input is its votes."""

    def __init__(self, iterations):
        super().__init__(1, 1, 2, 1, routelens.Routing(iterations=iterations))

    def forward(self, votes):
        return self.route(votes, votes.new_ones(votes.shape[:2]))


class SideBySide(nn.Module):
    """Each layer routes the same votes, and the scores are all of their lengths."""

    def __init__(self, **iterations):
        super().__init__()
        for name, count in iterations.items():
            self.add_module(name, GivenVotes(count))

    def forward(self, votes):
        return torch.cat([layer(votes).activations for layer in self.children()], 1)


class InSeries(SideBySide):
    """The first layer's two outputs are the votes of the second layer's one child."""

    def forward(self, votes):
        return self.second(self.first(votes).outputs[:, None]).activations


def squashed(length):
    return length**2 / (1 + length**2)


def by_kind(table):
    return table.set_index("intervention")


A = torch.tensor([2.0, 1.0]).view(1, 1, 2, 1)  # one child with scalar votes for two parents
LINK = 0.8833  # of A to parent 0, after three iterations


@pytest.mark.parametrize("model", [SideBySide(first=1, second=3), InSeries(first=1, second=3)])
def test_uniform_links_change_only_the_layer_that_iterates(model):
    table = intervene(model, A, kinds="uniform").query("intervention == 'uniform'").set_index("layer")
    assert list(table.index) == ["(all)", "first", "second"]
    assert table.score_change["first"] == table.activation_change["first"] == 0
    assert table.score_change["second"] == table.score_change["(all)"] > 1e-3
    assert table.accuracy.isna().all()  # there are no labels


def test_each_kind_against_its_closed_form():
    routed = np.array([squashed(2 * LINK), squashed(1 - LINK)])
    # The reference images are all A mirrored, so their links are A's, mirrored.
    table = by_kind(intervene(SideBySide(layer=3), A, [A.flip(2).repeat(3, 1, 1, 1)]))
    scale = table.scale["matched"]
    for kind, links in {
        "identity": (LINK, 1 - LINK),
        "uniform": (0.5, 0.5),
        "matched": (scale / 2, scale / 2),
        "frozen": (1 - LINK, LINK),
        "shuffled": (1 - LINK, LINK),
        "hardened": (1, 0),
    }.items():
        scores = squashed(np.array([2, 1]) * links)
        assert table.score_change[kind] == pytest.approx(abs(scores - routed).max(), abs=1e-4), kind
        assert table.flipped[kind] == scores.argmax(), kind
    assert table.activation_change["uniform"] < -0.03
    assert table.activation_change["matched"] == pytest.approx(0, abs=0.003)


def test_the_matched_run_follows_links_that_do_not_sum_to_one(caplog):
    model, votes = SideBySide(layer=1), 50 * A
    with routelens.rerouted(model, links="uniform", link_scale=0.01):
        table = by_kind(intervene(model, votes, [votes], kinds=["uniform", "matched"]))
    assert table.scale["matched"] == pytest.approx(0.02)
    assert table.score_change["matched"] < 1e-6 < 0.5 < table.score_change["uniform"]
    with routelens.rerouted(model, router="group"):  # which divides any scale out
        assert intervene(model, votes, [torch.randn(4, 5, 2, 3)], kinds="matched").intervention.tolist() == ["identity"]
    assert "matched intervention was left out for layer" in caplog.text


def test_random_links_span_their_range_and_follow_the_seed():
    model, votes = SideBySide(layer=1), torch.ones(500, 1, 1, 1)
    changes = [
        intervene_by_image(model, votes, kinds="random", seed=seed).activation_change[500:] for seed in (0, 0, 1)
    ]
    assert [changes[0].min(), changes[0].max()] == pytest.approx([squashed(0.8) - 0.5, squashed(1.2) - 0.5], abs=0.003)
    assert changes[0].equals(changes[1])
    assert not changes[0].equals(changes[2])


def test_donors_come_from_all_of_a_sorted_reference():
    reference = [A.repeat(200, 1, 1, 1), A.flip(2).repeat(200, 1, 1, 1)]
    table = by_kind(intervene(SideBySide(layer=3), A.repeat(300, 1, 1, 1), reference, kinds="shuffled"))
    assert 0.3 < table.flipped["shuffled"] < 0.7


def test_hardening_keeps_each_row_total_and_shares_ties():
    links = torch.tensor([[0.5, 0.3, 0.2], [0.4, 0.4, 0.2], [0.9, 0.2, 0.4]])
    torch.testing.assert_close(hardened(links), torch.tensor([[1, 0, 0], [0.5, 0.5, 0], [1.5, 0, 0]]))


def test_accuracy_is_paired_and_read_in_words():
    # Parent 1 has the larger plain sum, but routing sends the dissenting child away from parent 0, which then wins.
    votes = torch.tensor([[6.0, 0.0], [-4.0, 2.5]]).view(1, 2, 2, 1)
    images = torch.cat([votes.repeat(30, 1, 1, 1), votes.flip(2).repeat(30, 1, 1, 1)])
    labels = torch.tensor([0] * 30 + [1] * 24 + [0] * 6)
    table = intervene(SideBySide(layer=3), [(images, labels)], [images])
    row = by_kind(table).loc["uniform"]
    assert [row.accuracy_before, row.accuracy, row.corrected, row.spoiled] == pytest.approx([0.9, 0.1, 0.1, 0.9])
    assert row.change_low < row.change == pytest.approx(-0.8)
    assert "routing each example in its own way" in sentence("intervene", table)
    one_wiring = intervene(SideBySide(layer=3), [(images[:30], labels[:30])], [images[:5]])
    assert "fixed wiring" in sentence("intervene", one_wiring)
    idle = intervene(SideBySide(layer=1), [(images, labels)], [images])
    assert "do not show that accuracy needs routing" in sentence("intervene", idle)


@pytest.mark.parametrize(("gain", "loss"), [(0, 0.01), (0.01, 0.02), (0.02, 0.15), (0.3, 0.3)])
def test_the_interval_covers(gain, loss):
    images = 100
    outcomes = [(up, down, images - up - down) for up in range(images + 1) for down in range(images + 1 - up)]
    low, high = np.array([paired_interval(up, down, images) for up, down, _ in outcomes]).T
    chances = multinomial.pmf(outcomes, images, [gain, loss, 1 - gain - loss])
    coverage = chances[(low <= gain - loss) & (gain - loss <= high)].sum()
    assert 0.94 < coverage < (0.97 if loss > 0.1 else 1.0)


@pytest.mark.parametrize("router", [*ROUTERS, "uniform", "random"])
def test_every_router(router):
    model = untrained("caps1", router, size=8, classes=3)
    for module in model.modules():  # untrained batch norm would let the capsules vanish
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    model(torch.rand(8, 1, 8, 8))
    images, before = torch.rand(3, 1, 8, 8), {name: value.clone() for name, value in model.state_dict().items()}
    table = intervene(model, images, [torch.rand(2, 1, 8, 8)], layers="layer2")
    rows = by_kind(table)
    assert set(KINDS) - set(rows.index) <= {"matched"}
    assert rows.score_change["identity"] < 1e-4
    assert rows.score_change["random"] > 10 * rows.score_change["identity"]
    assert (table.not_finite == 0).all()
    assert model.training
    torch.testing.assert_close(model.state_dict(), before)


def test_results_do_not_depend_on_the_batch_size(checkpoint):
    model, data = routelens.load(checkpoint), routelens.load_data("sample")
    tables = [
        intervene_by_image(
            model, routelens.Batches(data, size, np.arange(20)), routelens.Batches(data, size, np.arange(20, 100))
        )
        for size in (7, 64)
    ]
    pd.testing.assert_frame_equal(*tables, atol=1e-5)


def test_uniform_links_give_the_accuracy_of_the_uniform_baseline(checkpoint):
    model, batches = routelens.load(checkpoint), routelens.Batches(routelens.load_data("sample"), 300)
    row = by_kind(intervene(model, batches, kinds="uniform", iters=10)).loc["uniform"]
    assert row.accuracy_before == routelens.evaluate(model, batches, 10).accuracy.item()
    with routelens.rerouted(model, links="uniform"):
        assert row.accuracy == routelens.evaluate(model, batches).accuracy.item() != row.accuracy_before


@pytest.mark.parametrize(("arch", "layer"), [("caps1", "layer2"), ("caps2", "block2.second"), ("caps3", "classes")])
def test_reusing_earlier_layers_changes_nothing(arch, layer):
    model, images = untrained(arch, "attention", size=8).eval(), torch.rand(2, 1, 8, 8)

    def tripled(name, step, links):
        return 3 * links if name == layer else links

    stem_runs = []
    model.stem[0].register_forward_hook(lambda *_: stem_runs.append(1))
    [plain] = captured(model, images, needs={"outputs", "reruns"})
    reused = plain.model.rerun(plain, tripled, [layer]).scores
    assert len(stem_runs) == 1
    with routelens.editing(model, tripled):
        torch.testing.assert_close(reused, model(images), rtol=1e-3, atol=1e-3)
    assert not torch.allclose(reused, plain.scores, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"kinds": "frozen"}, "needs reference"),
        ({"kinds": "unifrom"}, "did you mean 'uniform'"),
        ({"layers": "layr"}, "did you mean 'layer'"),
        ({"iters": "1..3"}, "one iteration count"),
    ],
)
def test_refusals(options, complaint):
    with pytest.raises(routelens.InputError, match=complaint):
        intervene(SideBySide(layer=3), A, **options)


@pytest.mark.parametrize("split", ["test", "train"])
def test_reference_images_are_never_scored(checkpoint, split):
    subject = open_subject(str(checkpoint), split=split, limit=100)
    reference = subject.set_reference_aside()
    scored, others = (
        {image.numpy().tobytes() for images, _ in batches for image in images}
        for batches in (subject.batches, reference)
    )
    assert (len(scored), len(others)) == ((100, 256) if split == "test" else (75, 25))
    assert not scored & others


def test_command(checkpoint, tmp_path, capsys):
    assert run_cli("intervene", "--model", checkpoint, "--limit", 100, "--out", tmp_path) == 0
    assert "Without retraining" in capsys.readouterr().out
    table, flipped = (pd.read_csv(tmp_path / f"{name}.csv") for name in ("interventions", "interventions_flipped"))
    assert table.intervention.tolist() == ["identity", *KINDS]
    assert len(flipped) == round(100 * table.flipped.sum()) > 0
    assert flipped.label.tolist() == routelens.load_data("sample").labels[flipped.image].tolist()
    assert (tmp_path / "interventions.png").exists()
    assert "classes" in refusal(capsys, "intervene", "--model", checkpoint, "--layer", "clases", "--out", tmp_path)
