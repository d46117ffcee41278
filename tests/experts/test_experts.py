"""The measures of gates, against counts by hand and against what transformers' experts were given."""

import math

import pandas as pd
import pytest
import torch
from foreign import styles
from scipy import stats

import routelens

pytest.importorskip("transformers")
from foreign.families import EXPERTS, build, given_to_experts, inputs_for

MEASURES = ["experts", "entropy", "measures", "polarization"]


def gate(rows):
    return {"gate": routelens.LayerTrace([torch.tensor([rows], dtype=torch.float32)], kind="experts")}


def tables(model, batches, **options):
    return [each.table for each in routelens.analyze(model, batches, MEASURES, **options).values()]


def assert_same(found, expected):
    for pair in zip(found, expected, strict=True):
        pd.testing.assert_frame_equal(*pair, atol=1e-5)


def loads(calls):
    counts = torch.stack([each[:, :EXPERTS].count_nonzero(0) for each in calls])
    return (counts / counts.sum(1, keepdim=True)).flatten().tolist()


def padded(inputs, left=0, right=0):
    return {name: torch.nn.functional.pad(each, (left, right)) for name, each in inputs.items()}


def test_counts_by_hand():
    trace = gate([[0.9, 0.1, 0, 0], [0.6, 0, 0.4, 0], [0.5, 0.5, 0, 0], [0, 0, 0, 0]])
    result = routelens.analyze(trace, None, "experts")["experts"]
    assert result.table.load.tolist() == pytest.approx([3 / 6, 2 / 6, 1 / 6, 0])
    assert result.table.weight.tolist() == pytest.approx([2 / 3, 0.6 / 3, 0.4 / 3, 0])
    assert result.overview.iloc[0].tolist() == ["gate", 4, 1.5, 2, 1, 0.25]
    pairs = result.details["experts_coactivation"].set_index(["expert", "other"]).coactivation
    assert [pairs[0, 1], pairs[1, 0], pairs[0, 2], pairs[1, 2]] == pytest.approx([2 / 3, 1, 1 / 3, 0])
    assert 3 not in pairs  # it has no tokens to share
    assert (
        "expert 0 takes 50.0%, or 2.00 times" in result.summary
        and "25.0% of the tokens reach no expert" in result.summary
    )


def test_the_load_of_a_dense_gate_is_its_weights():
    assert routelens.experts(gate([[0.9, 0.1], [0.7, 0.3]])).load.tolist() == pytest.approx([0.8, 0.2])


def test_capsules_have_no_experts():
    with pytest.raises(routelens.NotApplicable, match="routes to capsules"):
        routelens.experts(styles.Plain(), torch.randn(3, styles.N, styles.N))


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "deepseek_v3", "switch_transformers"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_load_and_entropy_are_those_of_what_ran(family, dtype, caplog):
    model = build(family).to(dtype)
    inputs = inputs_for(model, 3, 12)
    with torch.no_grad(), given_to_experts(model) as calls:
        model(**inputs)
    load, entropy, *_ = tables(model, inputs)
    assert load.load.tolist() == pytest.approx(loads(calls))
    expected = [stats.entropy(each, axis=1).mean() / math.log(EXPERTS) for each in calls]
    assert entropy.entropy.tolist() == pytest.approx(expected, abs=1e-5)
    assert not caplog.messages


def test_a_gate_that_always_chooses_the_same_two_has_collapsed():
    model = build("mixtral")
    for layer in model.model.layers:  # the scores are all but equal, so their softmax has an entropy near 1
        layer.post_attention_layernorm.register_forward_hook(lambda module, args, output: output.abs())
        layer.mlp.gate.weight.data.zero_()[2:4] = 0.01
    inputs = inputs_for(model, 4, 12)
    load, entropy, *_ = tables(model, inputs)
    assert load.load.tolist() == [0, 0, 0.5, 0.5, 0, 0, 0, 0] * 2 and set(load.idle) == {6}
    assert entropy.entropy.tolist() == pytest.approx([1 / 3] * 2) and entropy.information.max() < 1e-6
    assert [each.kind for each in routelens.check(model, inputs)] == ["gate-collapsed"] * 2


@pytest.mark.parametrize(("family", "left", "right"), [("mixtral", 20, 16), ("switch_transformers", 0, 36)])
def test_padding_changes_nothing(family, left, right):
    model = build(family)
    inputs = inputs_for(model, 2, 12)
    inputs |= {"decoder_attention_mask": inputs["attention_mask"]} if "decoder_input_ids" in inputs else {}
    expected = tables(model, inputs)
    assert_same(tables(model, padded(inputs, left, right)), expected)
    with torch.no_grad(), routelens.capture(model) as trace:
        model(**padded(inputs, left, right))
    assert_same(tables(trace, None), expected)
    assert not any("no expert" in note for note in routelens.check(model, padded(inputs, left, right)).notes)


def test_a_mask_that_is_given_by_position():
    model = build("mixtral")
    inputs = padded(inputs_for(model, 2, 6), right=4)
    with torch.no_grad(), routelens.capture(model) as trace:
        model(inputs["input_ids"], inputs["attention_mask"])
    assert set(routelens.experts(trace).tokens) == {12}


@pytest.mark.parametrize("extra", [0, 3])
def test_a_decoder_has_its_own_padding(extra):
    model = build("switch_transformers")
    source, target = inputs_for(model, 2, 5), inputs_for(model, 2, 9)
    own = {"decoder_input_ids": target["decoder_input_ids"], "decoder_attention_mask": target["attention_mask"]}
    expected = tables(model, source | own)
    assert expected[0].groupby("layer", sort=False).tokens.first().tolist() == [10, 10, 18, 18]
    assert_same(tables(model, padded(source, right=6) | padded(own, right=2 + extra)), expected)
    ids = padded(own, right=2 + extra)["decoder_input_ids"]
    collated = padded(source, right=6) | {"decoder_input_ids": ids, "labels": ids.masked_fill(ids == 0, -100)}
    assert_same(tables(model, collated), expected)


def test_a_position_is_no_separate_input():
    model = build("mixtral")
    batches = [inputs_for(model, 2, 12), inputs_for(model, 3, 9)]
    with torch.no_grad(), given_to_experts(model) as calls:
        for each in batches:
            model(**each)
    links = torch.cat(calls[::2])[:, :EXPERTS]
    _, entropy, measures, _ = found = tables(model, batches)
    information = (stats.entropy(links.mean(0)) - stats.entropy(links, axis=1).mean()) / math.log(EXPERTS)
    assert entropy.information[0] == pytest.approx(information, abs=1e-5)
    assert measures.dyr[0] == pytest.approx(links.numpy().std(0).mean() / math.sqrt(7 / 64), abs=1e-5)
    together = {name: torch.cat([batches[0][name], padded(batches[1], right=3)[name]]) for name in batches[0]}
    assert_same(tables(model, together), found)
    first, second = (routelens.analyze(model, each, MEASURES) for each in batches)
    assert_same([each.table for each in first.merge(second).values()], found)


def test_tokens_over_capacity_are_counted_and_padding_is_not(tmp_path):
    model = build("switch_transformers", expert_capacity=1)
    inputs = inputs_for(model, 2, 12)
    with torch.no_grad(), given_to_experts(model) as calls:
        model(**inputs)
    expected = [float((~each.any(1)).float().mean()) for each in calls]
    inputs = padded(inputs | {"decoder_attention_mask": inputs["attention_mask"]}, right=4)
    for each in (model, routelens.record(model, inputs, tmp_path / "trace.npz")):
        assert routelens.experts(each, inputs).query("expert == 0").dropped.tolist() == pytest.approx(expected)
    assert min(expected) >= 1 / 3


@pytest.mark.parametrize("use_cache", [True, False])
def test_generate_counts_every_token_but_the_padding(use_cache):
    model = build("mixtral")
    prompt = inputs_for(model, 2, 6)
    with routelens.capture(model) as trace:
        text = model.generate(**padded(prompt, left=3), max_new_tokens=4, do_sample=False, use_cache=use_cache)
    found = routelens.experts(trace)
    assert set(found.tokens) == {2 * (6 + 3)}  # the last token is never read
    pd.testing.assert_frame_equal(found, routelens.experts(model, text[:, 3:-1]), atol=1e-5)


def test_specialisation_is_the_load_of_each_group():
    model = build("mixtral")
    inputs = inputs_for(model, 4, 6)
    with torch.no_grad(), given_to_experts(model) as calls:
        model(**inputs)
    by_domain = routelens.analyze(model, inputs | {"domain": ["a", "b", "b", "b"]}, "experts", by="domain")["experts"]
    a, b = loads([each[:6] for each in calls]), loads([each[6:] for each in calls])
    assert by_domain.table.load.tolist() == pytest.approx(a + b)
    moved = 2 * (1 / 4) * (3 / 4) * (torch.tensor(a) - torch.tensor(b)).abs().view(2, -1).sum(1).max() / 2
    assert f"{moved:.1%} of the load would have to move" in by_domain.summary
    assert [axes.get_title() for axes in by_domain.plot().axes[:2]] == ["domain a (6 tokens)", "domain b (18 tokens)"]

    by_token, word = routelens.experts(model, inputs, by="input_ids"), inputs["input_ids"][0, 0].item()
    places = inputs["input_ids"].flatten() == word
    assert by_token.query("input_ids == @word").load.tolist() == pytest.approx(loads([each[places] for each in calls]))


def test_a_saved_table_draws_the_same_heat_map():
    table = routelens.experts(model := build("mixtral"), inputs_for(model))
    cells = routelens.plot_experts(table).axes[0].collections[0].get_array()
    assert cells.ravel().tolist() == pytest.approx((100 * table.load).tolist())


def test_sentences_speak_of_tokens_and_experts():
    results = routelens.analyze(model := build("mixtral"), inputs_for(model), ["entropy", "measures"])
    for said in (each.summary for each in results.values()):
        assert "tokens" in said and "expert" in said and "image" not in said and "parent" not in said
