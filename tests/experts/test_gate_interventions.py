"""Interventions on sparse gates, held to what the experts were given and to transformers' own loss."""

import copy

import pandas as pd
import pytest
import torch
from foreign import styles
from scipy import stats
from torch import nn

import routelens

pytest.importorskip("transformers")
from foreign.families import EXPERTS, VOCABULARY, build, inputs_for


def last_run(model, inputs, **options):
    """What the experts of a model with one gate were given: as it is, and in the last run."""
    calls, ran = [], []

    def note(module, args, kwargs):
        _, chosen, weights = (*args, *kwargs.values())[:3]
        calls.append(torch.zeros(len(chosen), EXPERTS).scatter(1, chosen, torch.tensor(weights.tolist())))

    [experts] = [each for each in model.modules() if type(each).__name__.endswith("Experts")]
    experts.register_forward_pre_hook(note, with_kwargs=True)
    model.register_forward_hook(lambda *_: ran.append(calls[-1]))
    table = routelens.intervene(model, inputs, **options)
    return ran[0], ran[-1], table.iloc[-1]


@pytest.fixture(params=["mixtral", "gpt_oss", "granitemoe", "deepseek_v3"])
def one_gate(request):
    model = build(request.param, num_hidden_layers=1)
    return model, inputs_for(model, 4, 24)


def test_uniform_keeps_the_chosen_experts(one_gate):
    before, after, row = last_run(*one_gate, kinds="uniform")
    torch.testing.assert_close(after, (before != 0) * before.sum(1, keepdim=True) / 2)
    assert row.kl > 0


def test_random_keeps_the_weights_and_spreads_the_load(one_gate):
    before, after, _ = last_run(*one_gate, kinds="random")
    torch.testing.assert_close(after.sort().values, before.sort().values)
    assert stats.chisquare(after.count_nonzero(0)).pvalue > 0.01
    assert (after.argmax(1) == before.argmax(1)).float().mean() < 0.3


def test_shuffled_gives_each_token_the_links_of_another_real_one(one_gate):
    model, inputs = one_gate
    inputs["attention_mask"][:, 20:] = 0
    before, after = (each.view(4, 24, -1)[:, :20] for each in last_run(model, inputs, kinds="shuffled")[:2])
    donors = (after[:, :, None] - before[:, None]).abs().sum(-1).min(-1)
    assert donors.values.max() < 1e-6 and (donors.indices != torch.arange(20)).all()
    assert (donors.indices.sort().values == torch.arange(20)).all()


def test_a_removed_expert_gets_nothing_and_the_others_make_up_for_it(one_gate):
    before, after, row = last_run(*one_gate, experts=3)
    assert before[:, 3].any() and not after[:, 3].any() and (row.intervention, row.expert) == ("removed 3", 3)
    torch.testing.assert_close(after.sum(1), before.sum(1))
    assert torch.equal(after[before[:, 3] == 0], before[before[:, 3] == 0])


@torch.no_grad()
def test_loss_and_divergence_against_a_model_that_was_changed_by_hand():
    model = build("mixtral")
    inputs, twin = inputs_for(model, 5, 9), copy.deepcopy(model)
    for layer in twin.model.layers:
        layer.mlp.gate.register_forward_hook(lambda _, args, out: (out[0], torch.full_like(out[1], 0.5), out[2]))
    old, new = (each(**inputs, labels=inputs["input_ids"]) for each in (model, twin))
    for given in (inputs, inputs["input_ids"], inputs | {"labels": inputs["input_ids"]}):
        control, row = routelens.intervene(model, given, kinds="uniform").iloc[:2].itertuples()
        assert [row.loss_before, row.loss] == pytest.approx([old.loss.item(), new.loss.item()], abs=1e-5)
    assert (control.loss_change, control.kl, control.flipped, control.output_change) == (0, 0, 0, 0)
    assert row.kl == pytest.approx(stats.entropy(old.logits.softmax(-1), new.logits.softmax(-1), axis=-1).mean(), 1e-3)
    assert row.flipped == pytest.approx((old.logits.argmax(-1) != new.logits.argmax(-1)).numpy().mean())
    assert row.output_change == pytest.approx(float((new.logits - old.logits).norm() / old.logits.norm()), 1e-4)
    losses = ([each(ids[None], labels=ids[None]).loss for ids in inputs["input_ids"]] for each in (twin, model))
    interval = stats.ttest_rel(*losses).confidence_interval()
    assert [row.loss_change_low, row.loss_change_high] == pytest.approx(interval, abs=1e-5)


@pytest.mark.parametrize("family", ["mixtral", "switch_transformers"])
@torch.no_grad()
def test_labels_are_read_as_the_model_reads_them(family):
    model = build(family)
    inputs = inputs_for(model) | {"labels": torch.randint(9, (2, 7)).index_fill(1, torch.tensor([1, 6]), -100)}
    assert routelens.intervene(model, inputs, kinds="random").loss[0] == pytest.approx(
        model(**inputs).loss.item(), abs=1e-5
    )


def test_neither_padding_nor_the_batch_size_matters():
    model = build("mixtral")
    inputs = inputs_for(model, 3, 8)
    inputs["attention_mask"][0, :3] = inputs["attention_mask"][1, 6:] = 0
    alone = [ids[mask == 1][None] for ids, mask in zip(*inputs.values(), strict=True)]
    result = routelens.analyze(model, inputs, "intervene")["intervene"]
    assert result.table.intervention[:5].tolist() == ["identity", "uniform", "random", "shuffled", "hardened"]
    pd.testing.assert_frame_equal(result.table, routelens.intervene(model, alone), atol=1e-4)
    assert "with another token's experts" in result.summary


def test_bfloat16_passes_the_control(caplog):
    model = build("mixtral").bfloat16()
    table = routelens.intervene(model, inputs_for(model), kinds="random")
    assert table.kl[0] == 0 < table.kl[1] and not caplog.messages


def test_each_expert_in_turn():
    model = build("mixtral", num_hidden_layers=1)
    inputs = inputs_for(model, 1, 3)
    result = routelens.analyze(model, inputs, "intervene", kinds="removed")["intervene"]
    unused = (routelens.experts(model, inputs).load == 0).tolist()
    assert (result.table.kl[1:] == 0).tolist() == unused and any(unused)
    assert result.plot().axes[0].get_title() == "one expert removed"


@pytest.mark.parametrize(("low", "named"), [(0.1, True), (-0.1, False), (float("nan"), False)])
def test_the_summary_names_only_what_an_interval_shows(low, named):
    model = build("mixtral")
    result = routelens.analyze(model, inputs_for(model), "intervene", kinds="random", experts=3)["intervene"]
    table = result.table.assign(loss_change=0.2, loss_change_low=low, loss_change_high=0.4 - low)
    said = result.analysis.summary(table)
    assert ("matters most" in said) == ("does the most harm" in said) == ("could be chance" not in said) == named


def test_a_gate_that_cannot_choose_keeps_the_other_interventions():
    model = build("deepseek_v4", num_hidden_layers=1, mlp_layer_types=["hash_moe"])
    model.model.layers[0].mlp.gate.tid2eid.copy_(torch.rand(VOCABULARY, EXPERTS).topk(2).indices)
    results = routelens.analyze(model, inputs_for(model), "intervene")
    assert results["intervene"].table.intervention.tolist() == ["identity", "uniform", "hardened"]
    assert (
        results.notes[0].startswith("The random intervention was left out")
        and "does not choose them" in results.notes[0]
    )


def test_a_gates_mark_whose_result_is_dropped_is_an_error():
    def choose(self, scores, leading):
        routelens.mark((shares := scores.softmax(-1)).unflatten(0, leading))
        return shares.topk(2)

    with pytest.raises(routelens.InputError, match="never used"):
        routelens.intervene(styles.changed(styles.SparseExperts, choose=choose)(), torch.randn(3, styles.N, styles.N))


def test_a_classifier_with_a_sparse_gate_is_judged_by_its_accuracy():
    model = nn.Sequential(styles.SparseExperts(), nn.Flatten(), nn.Linear(styles.N**2, 3))
    x = torch.randn(40, styles.N, styles.N)
    result = routelens.analyze(model, (x, model(x).argmax(1)), "intervene", reference=x)["intervene"]
    assert result.table.intervention.tolist() == ["identity", "uniform", "random", "shuffled", "hardened"]
    assert result.table.accuracy[0] == 1 and result.summary.startswith("Without retraining, random experts change acc")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [({"experts": 8}, r"its experts are 0\.\.7"), ({"by": "input_ids"}, "cannot name a key of each token")],
)
def test_refusals(options, complaint):
    with pytest.raises(routelens.InputError, match=complaint):
        routelens.intervene(model := build("mixtral"), inputs_for(model), **options)
