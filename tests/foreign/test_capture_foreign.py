import copy
import gc
import weakref

import pytest
import torch
from foreign import styles
from foreign.styles import N, changed, truth
from torch import nn
from torch.nn import functional as F

import routelens
from routelens.capture.discover.operations import Node, axis_of

FAULTY = [
    styles.Shared,
    changed(styles.Shared, axis=1),
    changed(styles.Repeated, axis=2),
    changed(styles.Convolutional, axis=1),
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def captured(model, x, **options):
    with routelens.capture(model, **options) as trace:
        model(x)
    return trace


def assert_true_links(trace, model):
    expected = truth(model)
    assert list(trace) == list(expected)
    for name, couplings in expected.items():
        torch.testing.assert_close(trace[name].couplings, couplings, rtol=1e-6, atol=0)


@pytest.mark.parametrize("batch", [1, 3, N])
@pytest.mark.parametrize("style", styles.SOUND + FAULTY)
def test_links_are_those_inside_the_model(style, batch):
    model = style()
    for _ in range(2):  # the second pass reuses the first one's analysis
        assert_true_links(captured(model, torch.randn(batch, N, N)), model)


@pytest.mark.parametrize("style", [styles.Plain, styles.OutputsFirst, styles.Prior, styles.Repeated, styles.Folded])
@pytest.mark.parametrize("sizes", [(5, 3, 2), (1, 2, 3), (3, 2, 1)])
def test_votes_and_activations(style, sizes):
    model, x = style(*sizes), torch.randn(6, sizes[0], sizes[2])
    with routelens.capture(model, vote_sums=True) as trace:
        poses = model(x)
    assert_true_links(trace, model)
    torch.testing.assert_close(trace["layer"].vote_sums, torch.einsum("ijdk,bik->bjd", model.weight, x))
    torch.testing.assert_close(captured(model, x)["layer"].activations, poses.norm(dim=-1))


@pytest.mark.parametrize("style", styles.SOUND)
def test_outputs_and_gradients_are_bit_identical(style):
    model, x = style(), torch.randn(3, N, N, requires_grad=True)

    def run():
        torch.manual_seed(1)
        output = model(x)
        return output, *torch.autograd.grad(output.sin().sum(), [x, *model.parameters()], materialize_grads=True)

    plain = run()
    with routelens.capture(model):
        watched = run()
    assert all(map(torch.equal, plain, watched))


def test_torchs_transformer_keeps_its_fused_path():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(N, 2, 8, batch_first=True), 2)
    model, x = nn.Sequential(encoder, styles.Plain()).eval(), torch.randn(3, N, N)
    with torch.no_grad():
        plain = model(x)
        with routelens.capture(model) as trace:
            assert torch.equal(model(x), plain)
    assert_true_links(trace, model)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_is_refused_clearly():
    scripted = torch.jit.script(nn.Softmax(-1))
    for model in (scripted, nn.Sequential(scripted)):
        with pytest.raises(routelens.InputError, match="TorchScript cannot be watched"):
            captured(model, torch.randn(3, N, N))


def test_attention_and_the_decoders_softmax_are_left_out():
    model = styles.Classifier()
    assert_true_links(captured(model, torch.rand(3, 1, 28, 28)), model)


@pytest.mark.parametrize("style", [styles.Experts, styles.SparseExperts])
def test_the_class_softmax_of_an_expert_is_no_gate(style, caplog):
    model = style()
    model.experts = nn.ModuleList(nn.Sequential(expert, nn.Softmax(-1)) for expert in model.experts)
    assert_true_links(captured(model, torch.randn(3, N, N)), model)
    assert not caplog.text


def test_the_model_runs_once_and_is_left_as_it_was():
    model, calls = styles.Plain(), []
    model.register_forward_hook(lambda *_: calls.append(1))
    before = set(vars(model))
    captured(model, torch.randn(2, N, N))
    with pytest.raises(RuntimeError):
        captured(model, torch.randn(2, N, N + 1))
    assert calls == [1] and set(vars(model)) == before
    assert not torch.overrides.has_torch_function_unary(torch.ones(1))
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_a_module_that_is_used_twice_gives_two_layers():
    shared = styles.Plain()
    trace = captured(nn.Sequential(shared, shared), torch.randn(3, N, N))
    assert {name: layer.iterations for name, layer in trace.items()} == {"0": 3, "0#2": 3}
    assert torch.equal(trace["0#2"].couplings, truth(shared)["layer"])


def test_links_changed_in_place_afterwards_are_kept_as_they_were():
    model = changed(styles.Plain, normalise=lambda self, b: b.softmax(2).mul_(2))()
    with torch.no_grad():
        assert torch.equal(2 * captured(model, torch.randn(3, N, N))["layer"].couplings, truth(model)["layer"])


@pytest.mark.parametrize("vote_sums", [False, True])
def test_outputs_changed_in_place_afterwards_keep_their_activations(vote_sums):
    model, x = nn.Sequential(styles.Plain(), nn.ReLU(inplace=True)), torch.randn(3, N, N)
    layer = captured(model, x, vote_sums=vote_sums)["0"]
    torch.testing.assert_close(layer.activations, model[0](x).norm(dim=-1))
    assert not layer.couplings.requires_grad


def test_an_orphan_output_that_is_sliced_off():
    model = changed(styles.Plain, normalise=lambda self, b: F.pad(b, (1, 0)).softmax(2)[..., 1:])()
    assert_true_links(captured(model, torch.randn(3, N, N)), model)


def test_half_precision_and_inference_mode():
    model = styles.Plain().bfloat16()
    with torch.inference_mode():
        couplings = captured(model, torch.randn(3, N, N).bfloat16())["layer"].couplings
    assert torch.equal(couplings, truth(model)["layer"].float())


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.last, self.ours, self.first = styles.Plain(), routelens.DenseCapsules(N, N, N, N), styles.Plain()

    def forward(self, x):
        return self.last(self.ours(self.first(x)).outputs)


def test_our_layers_and_others_together_come_in_running_order():
    assert list(captured(Mixed(), torch.randn(3, N, N))) == ["first", "ours", "last"]


def test_a_factor_made_from_guarded_lengths_is_not_taken_for_the_links():
    def route(self, u):
        lengths = u.square().sum(-1).clamp_min(1e-12).sqrt()
        factors, logits, self.seen = lengths / (1 + lengths), torch.zeros(u.shape[:3]), []
        for _ in range(3):
            self.seen.append(links := logits.softmax(2))
            outputs = routelens.squash(((links * factors)[..., None] * u).sum(1))
            logits = logits + (u * outputs[:, None]).sum(-1)
        return outputs

    model = changed(styles.Plain, route=route)()
    assert_true_links(captured(model, torch.randn(3, N, N)), model)


@pytest.mark.parametrize("router", ["dynamic", "em", "sda"])
def test_a_model_that_calls_route(router):
    def route(self, u):
        result = routelens.route(u, router)
        self.seen = result.links
        return result.outputs

    model = changed(styles.Plain, route=route)()
    assert_true_links(captured(model, torch.randn(3, N, N)), model)


@pytest.mark.parametrize("ours", [False, True])
def test_compiled_and_wrapped_models(ours):
    plain = nn.Sequential(routelens.DenseCapsules(N, N, N, N) if ours else styles.Plain())
    x = torch.randn(3, N, N)
    whole, part, in_place = (copy.deepcopy(plain) for _ in range(3))
    part[0] = torch.compile(part[0], backend="eager")
    in_place.compile(backend="eager")
    compiled = torch.compile(whole, backend="eager")
    compiled(x)  # hooks that are added from now on would not fire
    expected = captured(plain, x)["0"].couplings
    for model in (compiled, part, in_place, nn.DataParallel(plain, device_ids=[0])):
        assert torch.equal(captured(model, x)["0"].couplings.cpu(), expected)
        plain.cpu()


@pytest.mark.filterwarnings("ignore:Implicit dimension")
@pytest.mark.parametrize("rank", range(1, 6))
def test_the_axis_of_a_softmax_without_dim_is_torchs(rank):
    logits = torch.randn((2,) * rank)
    assert torch.equal(F.softmax(logits), logits.softmax(axis_of(Node("softmax", logits.shape, 0), rank)))


class Pooling(nn.Module):
    """Softmaxes that weigh sums without routing: attention in two heads, two kinds of pooling, and an entropy."""

    def __init__(self):
        super().__init__()
        self.qkv, self.pool, self.read = nn.Linear(N, 3 * N), nn.Linear(N, 2), nn.Linear(N, 3)

    def forward(self, x):
        q, k, v = self.qkv(x).view(-1, N, 3, 2, 2).permute(2, 0, 3, 1, 4)
        x = ((q @ k.mT).softmax(-1) @ v).transpose(1, 2)
        by_head = (self.pool(x.flatten(2)).softmax(1)[..., None] * x).sum(1).flatten(1)
        scores = self.read(by_head + (x[..., 0, :1].softmax(1) * x.flatten(2)).sum(1))
        return (scores.softmax(-1) * scores.log_softmax(-1)).sum(-1)


class Attention(nn.Module):
    def forward(self, x):
        return (x @ x.mT).softmax(-1) @ x


def one_input_at_a_time(self, u):
    b = torch.zeros(u.shape[:3])
    for _ in range(2):
        c = b.softmax(2)
        v = sum(c[:, i, :, None] * u[:, i] for i in range(N))
        b = b + (u * v[:, None]).sum(-1)
    return v


@pytest.mark.parametrize(
    ("style", "message"),
    [
        (nn.Flatten, "calls no softmax.*routelens.mark"),
        (Pooling, "is attention or a read-out"),
        (Attention, r"test_capture_foreign.py:\d+\) is attention"),
        (changed(styles.Plain, route=one_input_at_a_time), "cannot tell the axes.*routelens.mark"),
        (changed(styles.Plain, normalise=lambda self, b: routelens.mark(b, inputs=0)), "different axes"),
    ],
)
def test_what_cannot_be_read_is_refused_with_advice(style, message):
    with pytest.raises(routelens.InputError, match=message):
        captured(style(), torch.randn(N, N, N))


def test_a_block_in_which_the_model_never_ran():
    model = styles.Classifier()
    with pytest.raises(routelens.InputError, match="nothing was captured"), routelens.capture(model):
        model.digits(torch.randn(2, 18, N))


def test_a_layer_that_cannot_be_read_beside_one_that_can_is_warned_of(caplog):
    model = nn.Sequential(styles.Plain(), changed(styles.Plain, route=one_input_at_a_time)())
    assert list(captured(model, torch.randn(3, N, N))) == ["0"]
    assert "a layer was not captured" in caplog.text


def test_a_mark_overrides_the_softmax_and_names_the_layer():
    model = changed(styles.Plain, normalise=lambda self, b: routelens.mark(b.softmax(2) / 2, name="halved"))()
    trace = captured(model, torch.randn(3, N, N))
    assert list(trace) == ["halved"] and torch.equal(trace["halved"].couplings, truth(model)["layer"])
    links = torch.ones(2, 2)
    assert routelens.mark(links) is links


def reverse_outputs(name, step, links):
    return links.flip(-1) * (1 + step)


@pytest.mark.parametrize("capture_first", [False, True])
@pytest.mark.parametrize("style", [styles.Plain, styles.OutputsFirst, styles.Prior, styles.Repeated, styles.Folded])
def test_editing_equals_editing_our_own_router(style, capture_first):
    model, x = style(5, 3, 2), torch.randn(6, 5, 2)
    if style is styles.Prior:
        nn.init.zeros_(model.prior)
    votes = torch.einsum("ijdk,bik->bijd", model.weight, x)
    expected = routelens.route(votes, edit=lambda links, step: reverse_outputs("", step, links))
    blocks = [routelens.capture(model), routelens.editing(model, reverse_outputs)][:: 1 if capture_first else -1]
    with blocks[0] as first, blocks[1] as second:
        poses = model(x)
    torch.testing.assert_close(poses, expected.outputs)
    torch.testing.assert_close((first or second)["layer"].couplings, expected.couplings)


@pytest.mark.parametrize("style", [style for style in styles.SOUND if not issubclass(style, styles.SparseExperts)])
def test_an_edit_reaches_every_step_and_the_identity_changes_nothing(style):
    model, x, calls = style(), torch.randn(3, N, N), []

    def run(edit):
        torch.manual_seed(1)
        with routelens.editing(model, edit), routelens.capture(model) as trace:
            return model(x), trace

    torch.manual_seed(1)
    plain = model(x)
    same, trace = run(lambda name, step, links: calls.append((name, step)) or links)
    assert torch.equal(same, plain)
    assert sorted(calls) == sorted((name, step) for name in trace for step in range(trace[name].iterations))
    ramp = torch.arange(1.0, N + 1) / 10
    other, trace = run(lambda name, step, links: ramp.expand_as(links))
    assert not torch.equal(other, plain)
    assert all(torch.equal(layer.couplings, ramp.expand_as(layer.couplings)) for layer in trace.values())


def test_gradients_flow_through_edited_links():
    model, x = styles.OutputsFirst(iters=1), torch.randn(3, N, N)
    links, again = (torch.full((3, N, N), 0.3, requires_grad=True) for _ in range(2))
    with routelens.editing(model, lambda *_: links):
        model(x).sum().backward()
    styles.squash(torch.einsum("bij,ijdk,bik->bjd", again, model.weight, x)).sum().backward()
    torch.testing.assert_close(links.grad, again.grad)


def test_edits_that_cannot_be_made_in_full_say_so(caplog):
    model = styles.Shared()
    with routelens.editing(model, lambda name, step, links: torch.rand_like(links)):
        model(torch.randn(3, N, N))
    assert "the first one serves for all" in caplog.text
    for model, edit, message in [
        (styles.TopFirstExperts(), lambda name, step, links: links + 1, "runs at most 2 for a token"),
        (styles.Plain(), lambda name, step, links: links[0], "gave the shape"),
    ]:
        with pytest.raises(routelens.InputError, match=message), routelens.editing(model, edit):
            model(torch.randn(3, N, N))
