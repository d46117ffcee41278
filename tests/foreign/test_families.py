"""Every mixture of experts in transformers: the trace and the edits are held to what its experts were given."""

import pytest
import torch

import routelens

transformers = pytest.importorskip("transformers")
from foreign import families  # noqa: E402
from foreign.families import EXPERTS, build, given_to_experts, inputs_for  # noqa: E402

EXCEPTIONS = {
    "doge": "it scores pairs of keys, and is refused",
    "nllb_moe": "its experts module reads a mask as indices, and runs experts 0 and 1 whatever the gate chose",
    "vitpose_backbone": "the caller names the expert: there is no gate",
}
# One of each kind of gate. The rest run with ROUTELENS_ALL_FAMILIES=1.
USUAL = """mixtral qwen2_moe olmoe deepseek_v2 deepseek_v3 deepseek_v4 gpt_oss granitemoe jetmoe llama4 longcat_flash
phimoe switch_transformers gemma4 inkling inkling2 qwen4_moe zaya""".split()  # noqa: SIM905
pytestmark = pytest.mark.filterwarnings("ignore")


def next_expert(name, step, links):
    """Further columns are experts that need no bank: shared ones, or those that pass a token on unchanged."""
    return torch.cat([links[..., :EXPERTS].roll(1, -1), links[..., EXPERTS:]], -1)


def assert_as_given(trace, calls):
    assert len(trace) == len(calls) > 0
    for layer, given in zip(trace.values(), calls, strict=True):
        assert layer.kind == "experts" and layer.iterations == 1
        assert torch.equal(layer.links[0].flatten(0, 1)[:, :EXPERTS], given[:, :EXPERTS])


@torch.no_grad()
def check_family(model):
    inputs, asked = inputs_for(model), {}
    plain = model(**inputs)[0]
    with given_to_experts(model) as calls, routelens.capture(model) as trace:
        assert torch.equal(model(**inputs)[0], plain)
    assert_as_given(trace, calls)
    for layer in trace.values():
        assert layer.links[0].shape[:2] == inputs["input_ids"].shape
        assert layer.probabilities.shape == layer.links[0].shape and layer.probabilities.min() >= 0

    with routelens.editing(model, lambda name, step, links: links):
        assert torch.equal(model(**inputs)[0], plain)
    edit = routelens.editing(model, lambda name, *step: asked.setdefault(name, next_expert(name, *step)))
    with edit, routelens.capture(model) as edited, given_to_experts(model) as calls:
        assert not torch.equal(model(**inputs)[0], plain)
    first = next(iter(trace))
    assert torch.equal(asked[first], next_expert(first, 0, trace[first].links[0]))
    # Each bank is called twice: once to try the gate out, and once for real.
    for (name, layer), given in zip(edited.items(), calls[1::2], strict=True):
        assert torch.equal(layer.links[0], asked[name])
        assert torch.equal(given[:, :EXPERTS] != 0, asked[name].flatten(0, 1)[:, :EXPERTS] != 0)


@pytest.mark.parametrize("family", sorted(families.wanted(USUAL) - EXCEPTIONS.keys()))
def test_a_family(family):
    check_family(build(family))


@pytest.mark.parametrize("kernel", ["eager", "batched_mm", "grouped_mm"])
@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_way_to_run_the_experts(family, kernel, dtype):
    check_family(build(family, experts_implementation=kernel).to(dtype))


def test_an_edited_model_computes_what_the_edit_says():
    model = build("mixtral", num_hidden_layers=1)
    block, tokens = model.model.layers[0].mlp, torch.randn(2, 5, 32)
    links = torch.rand(2, 5, EXPERTS) * (torch.rand(2, 5, EXPERTS).argsort(-1) < 2)
    weights, chosen = links.flatten(0, 1).topk(2)
    with torch.no_grad(), routelens.editing(block, lambda *_: links), given_to_experts(block):  # it calls .float()
        torch.testing.assert_close(block(tokens), block.experts(tokens.flatten(0, 1), chosen, weights).view_as(tokens))


def test_a_gate_that_scores_pairs_of_keys_is_refused():
    model = build("doge")
    with pytest.raises(routelens.InputError, match="pairs of keys"), routelens.capture(model):
        model(**inputs_for(model))


def test_tokens_over_capacity_are_dropped():
    model = build("switch_transformers", expert_capacity=1)
    with given_to_experts(model) as calls, routelens.capture(model) as trace:
        model(**inputs_for(model, tokens=12))
    assert_as_given(trace, calls)
    for layer in trace.values():
        assert layer.links[0].count_nonzero(1).max() == 1 and not layer.links[0].any(-1).all()
        torch.testing.assert_close(layer.probabilities.sum(-1), torch.ones(2, 12))


def test_a_gate_that_looks_its_experts_up_keeps_them():
    model = build("deepseek_v4", mlp_layer_types=["hash_moe", "moe"])
    model.model.layers[0].mlp.gate.tid2eid.copy_(torch.rand(families.VOCABULARY, EXPERTS).topk(2).indices)
    with given_to_experts(model) as calls, routelens.capture(model) as trace:
        model(**inputs_for(model))
    assert_as_given(trace, calls)
    with pytest.raises(routelens.InputError, match="does not choose them"), routelens.editing(model, next_expert):
        model(**inputs_for(model))


@pytest.mark.parametrize("family", ["mixtral", "jetmoe"])
@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("edit", [lambda name, step, links: links, next_expert])
def test_generate_keeps_every_token(family, use_cache, edit):
    model = build(family)
    with torch.no_grad(), routelens.editing(model, edit), routelens.capture(model) as trace:
        for _ in range(2):  # the second text does not go on from the first
            text = model.generate(**inputs_for(model), max_new_tokens=3, do_sample=False, use_cache=use_cache)
        generated = dict(trace)
        scores = model(input_ids=text[:, :-1]).logits
    assert torch.equal(scores[:, -3:].argmax(-1), text[:, -3:])
    for name, layer in trace.items():
        torch.testing.assert_close(generated[name].couplings, layer.couplings, atol=1e-4, rtol=1e-3)
        torch.testing.assert_close(generated[name].probabilities, layer.probabilities, atol=1e-4, rtol=1e-3)


def test_the_balancing_loss_and_the_norms_mislead_nothing(caplog):
    model = build("mixtral").train()
    inputs = inputs_for(model)
    with given_to_experts(model) as calls, routelens.capture(model) as trace:
        model(**inputs, labels=inputs["input_ids"], output_router_logits=True).loss.backward()
    assert_as_given(trace, calls)
    assert list(trace) == ["model.layers.0.mlp.gate", "model.layers.1.mlp.gate"] and not caplog.messages


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3", "gpt_oss"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_check_finds_a_sound_family_sound(family, dtype):
    model = build(family).to(dtype)
    assert routelens.check(model, inputs_for(model, 4, 12)["input_ids"]) == []


def test_check_finds_the_faults_of_gates():
    model = build("mixtral", num_experts_per_tok=1)
    ids = inputs_for(model, 4, 12)["input_ids"]
    assert [each.kind for each in routelens.check(model, ids)] == ["gate-cannot-learn"] * 2
    model = build("gpt_oss")
    model.model.layers[1].mlp.router.bias.data[2:4] = 20
    [finding] = routelens.check(model, ids)
    assert (finding.kind, finding.layer) == ("gate-collapsed", "model.layers.1.mlp.router")
    assert "Experts 2, 3 take 100%" in finding.evidence
    # Two of eight experts can hold one bit of three at most, however even the softmax before the choice is.
    assert routelens.entropy(model, ids).entropy.max() <= 1 / 3 + 1e-6
