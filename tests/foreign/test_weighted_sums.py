"""Links are found from the sum that they weigh, however they were made and however that sum is written."""

import math

import pytest
import torch
from foreign import styles
from foreign.styles import N, changed, squash, truth
from torch import nn
from torch.nn import functional as F

import routelens
from routelens.capture.discover import shares
from routelens.errors import JobError


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def captured(model, *inputs, **options):
    with routelens.capture(model, **options) as trace:
        model(*inputs)
    return trace


def assert_captured_and_editable(model, *inputs, kind="capsules"):
    with torch.no_grad():
        torch.manual_seed(1)
        plain = model(*inputs)
        torch.manual_seed(1)
        with routelens.capture(model) as trace:
            assert torch.equal(model(*inputs), plain)
        assert list(trace) == ["layer"] and trace["layer"].kind == kind
        torch.testing.assert_close(trace["layer"].couplings, truth(model)["layer"], rtol=1e-6, atol=0)
        for edit, same in [(lambda name, step, links: links, True), (lambda name, step, links: links.flip(-1), False)]:
            torch.manual_seed(1)
            with routelens.editing(model, edit):
                assert torch.equal(model(*inputs), plain) == same


def sinkhorn(b, axes):
    c = b.exp()
    for axis in axes:
        c = c / c.sum(axis, keepdim=True)
    return c


def log_sinkhorn(b):
    for axis in (2, 1, 2, 1):
        b = b - b.logsumexp(axis, keepdim=True)
    return b.exp()


def scaled_sinkhorn(b):
    kernel = b.exp()
    rows = 1 / kernel.sum(2, keepdim=True)
    columns = 1 / (kernel * rows).sum(1, keepdim=True)
    return rows * kernel * columns


def top_two(b):
    values, chosen = b.softmax(2).topk(2, 2)
    return torch.zeros_like(b).scatter(2, chosen, values / values.sum(2, keepdim=True))


def masked_and_renormalised(b):
    c = b.softmax(2) * (torch.arange(b.shape[2]) > 0)
    return c / c.sum(2, keepdim=True)


def hardest(b):
    return F.one_hot(b.argmax(2), b.shape[2]).float()


def max_min(b):
    low, high = b.amin(2, keepdim=True), b.amax(2, keepdim=True)
    return (b - low) / (high - low + 1e-3)


NORMALISERS = {
    "by hand": lambda b: b.exp() / b.exp().sum(2, keepdim=True),
    "stable": lambda b: (e := (b - b.amax(2, keepdim=True)).exp()) / (e.sum(2)[..., None] + 1e-9),
    "in place": lambda b: (e := b.exp()).div_(e.sum(2, keepdim=True)),
    "log_softmax": lambda b: b.log_softmax(2).exp(),
    "logsumexp": lambda b: (b - b.logsumexp(2, keepdim=True)).exp(),
    "softmin": lambda b: F.softmin(-b, 2),
    "gumbel": lambda b: F.gumbel_softmax(b, dim=2),
    "l1": lambda b: F.normalize(F.softplus(b), p=1, dim=2),
    "l1, by hand": lambda b: (e := b.exp()) / e.norm(p=1, dim=2, keepdim=True),
    "kernel": lambda b: (k := 1 / (1 + b * b)) / k.sum(2, keepdim=True),
    "sigmoid": torch.sigmoid,
    "relu": lambda b: F.relu(b + 0.25),
    "max-min": max_min,
    "sinkhorn": lambda b: sinkhorn(b, (1, 2, 1, 2)),
    "sinkhorn, columns last": lambda b: sinkhorn(b, (2, 1, 2, 1)),
    "log sinkhorn": log_sinkhorn,
    "scaled sinkhorn": scaled_sinkhorn,
    "top two": top_two,
    "masked": masked_and_renormalised,
    "masked by plain numbers": lambda b: b.softmax(2) * torch.tensor([0.0] + [1.0] * (b.shape[2] - 1)),
    "threshold": lambda b: F.threshold(b.softmax(2), 0.2, 0.0),
    "sharpened": lambda b: (s := b.softmax(2) ** 2) / s.sum(2, keepdim=True),
    "reciprocal": lambda b: 1 / b.exp().sum(2, keepdim=True).clamp(min=1e-9) * b.exp(),
    "both ways": lambda b: b.softmax(2) * b.softmax(1),
    "straight through": lambda b: hardest(b) - (c := b.softmax(2)).detach() + c,
    "straight through, bracketed": lambda b: (c := b.softmax(2)) + (hardest(b) - c).detach(),
    "one example at a time": lambda b: torch.stack([each.softmax(1) for each in b]),
}


@pytest.mark.parametrize("name", NORMALISERS)
@pytest.mark.parametrize(("sizes", "start"), [((N, N, N), torch.zeros), ((5, 3, 2), torch.rand)])
def test_links_however_they_are_made(name, sizes, start, caplog):
    members = {"normalise": lambda self, b: NORMALISERS[name](b), "start": lambda self, u: start(u.shape[:3])}
    if name == "max-min":
        members["start"] = lambda self, u: torch.rand(u.shape[:3])
    assert_captured_and_editable(changed(styles.Plain, **members)(*sizes), torch.randn(N, sizes[0], sizes[2]))
    assert not caplog.messages


def folded(tensor):
    return tensor.transpose(1, 2).flatten(0, 1)


SUMS = {
    "baddbmm": lambda c, u: torch.baddbmm(torch.ones(1, 1, 1), folded(c)[:, None], folded(u)).view_as(u[:, 0]),
    "vecdot": lambda c, u: torch.linalg.vecdot(c[..., None], u, dim=1),
    "linalg.matmul": lambda c, u: torch.linalg.matmul(c.mT[:, :, None], u.transpose(1, 2))[:, :, 0],
    "mean": lambda c, u: (u * c[..., None]).mean(1),
    "in place": lambda c, u: u.clone().mul_(c[..., None]).sum(1),
    "scaled": lambda c, u: (3 * c[..., None] * u / 2).sum(1),
    "masked terms": lambda c, u: (c[..., None] * u).masked_fill(u > 9, 0).sum(1),
    "one output at a time": lambda c, u: torch.stack(
        [(c[:, :, j, None] * u[:, :, j]).sum(1) for j in range(c.shape[2])], 1
    ),
    "subtracted": lambda c, u: ((c - 0.1)[..., None] * u).sum(1),
    "from one": lambda c, u: ((1 - c)[..., None] * u).sum(1),
    "residuals": lambda c, u: (c[..., None] * u - c[..., None] * u.mean(1, keepdim=True) / 2).sum(1),
    "activations": lambda c, u: ((c * u.norm(dim=(2, 3)).softmax(1)[..., None])[..., None] * u).sum(1),
    "used less unused": lambda c, u: (
        ((a := u.sum((2, 3))[..., None].sigmoid()) * c - 0.3 * (a - a * c))[..., None] * u
    ).sum(1),
}


@pytest.mark.parametrize("name", SUMS)
@pytest.mark.parametrize("sizes", [(N, N, N), (5, 3, 2), (1, 3, 2)])
def test_sums_however_they_are_written(name, sizes):
    def route(self, u):
        b = torch.zeros(u.shape[:3])
        for _ in range(self.iters):
            self.seen.append(c := b.softmax(2))
            v = squash(SUMS[name](c, u) + 0.1)
            b = b + (u * v[:, None]).sum(-1)
        return v

    assert_captured_and_editable(changed(styles.Plain, route=route)(*sizes), torch.randn(N, sizes[0], sizes[2]))


def test_a_squash_written_with_einsum():
    def by_einsum(self, s):
        squared = torch.einsum("bjd,bjd->bj", s, s)[..., None]
        return s * squared.sqrt() / (1 + squared)

    model, x = changed(styles.Plain, squash=by_einsum)(), torch.randn(3, N, N)
    torch.testing.assert_close(captured(model, x)["layer"].activations, model(x).norm(dim=-1))


@pytest.mark.parametrize("kind", [torch.bool, torch.float32])
def test_padding_that_the_model_masks_has_no_links_and_gets_none(kind):
    class Padded(styles.Plain):
        def forward(self, x, mask):
            self.mask = mask
            return super().forward(x)

        def normalise(self, b):
            return b.softmax(2) * self.mask[..., None]

    model, inputs = Padded(), (torch.randn(3, N, N), (torch.arange(N) < 2).expand(3, N).to(kind))
    assert_captured_and_editable(model, *inputs)
    with routelens.editing(model, lambda name, step, links: torch.ones_like(links)):
        assert captured(model, *inputs)["layer"].couplings.sum((0, 1, 3)).tolist() == [36, 36, 0, 0]


class Edges(nn.Module):
    """Each edge of one graph is shared out among three channels."""

    def __init__(self, add):
        super().__init__()
        self.add, self.linear, self.iters = add, nn.Linear(6, 12), 3

    def forward(self, x, source, target):
        self.seen, z = [], F.normalize(self.linear(x).relu().view(-1, 3, 4), dim=2)
        centre = z
        for _ in range(self.iters):
            c = self.normalise((z[source] * centre[target]).sum(2, keepdim=True))
            self.seen.append(c[None, :, :, 0])
            centre = F.normalize(self.add(z, target, c * z[source]), dim=2)
        return centre

    def normalise(self, b):
        return b.softmax(1)


@pytest.mark.parametrize("edges", [10, 25])
@pytest.mark.parametrize(
    "add",
    [
        lambda z, rows, terms: z.index_add(0, rows, terms),
        lambda z, rows, terms: z.clone().scatter_add_(0, rows[:, None, None].expand_as(terms), terms),
        lambda z, rows, terms: z.scatter_reduce(0, rows[:, None, None].expand_as(terms), terms, "mean"),
        lambda z, rows, terms: z.index_put((rows,), terms, accumulate=True),
    ],
)
def test_sums_over_the_edges_of_a_graph(add, edges):
    model, x, graph = Edges(add), torch.randn(10, 6), torch.randint(10, (2, edges))
    assert_captured_and_editable(model, x, *graph)
    findings = routelens.check(routelens.adapt(model, prepare=lambda x: (x, *graph)), x)
    assert findings == [] and "not a batch leak" in " ".join(findings.notes)


def test_marked_edges_are_counted_once_and_are_no_leak():
    class Marked(Edges):
        def normalise(self, b):
            return routelens.mark(b.softmax(1), batch=None, inputs=0, outputs=1)

    x, graph = torch.randn(10, 6), torch.randint(10, (2, 25))
    model = routelens.adapt(Marked(lambda z, *terms: z.index_add(0, *terms)), prepare=lambda x: (x, *graph))
    assert routelens.polarization(model, [x])["count"].sum() == 25 * 3
    assert routelens.check(model, x) == []


class Neighbours(nn.Module):
    """Each node routes five neighbours, of which some are padding."""

    def forward(self, x, neighbours):
        self.seen, centre = [], x.view(-1, 3, 2)
        z, b = F.pad(x, (0, 0, 0, 1))[neighbours].view(len(x), 5, 3, 2), torch.zeros(len(x), 5, 3)
        for _ in range(3):
            self.seen.append(c := b.softmax(2))
            v = F.normalize((c[..., None] * z).sum(1) + centre, dim=2)
            b = (z * v[:, None]).sum(3)
        return v


def test_a_fixed_number_of_neighbours():
    model, x, neighbours = Neighbours(), torch.randn(10, 6), torch.randint(11, (50,))
    assert_captured_and_editable(model, x, neighbours)
    assert routelens.check(routelens.adapt(model, prepare=lambda x: (x, neighbours)), x) == []


def test_a_loop_over_the_inputs_gives_a_layer_for_each():
    def route(self, u):
        votes, logits = u.unbind(1), list(torch.zeros(N, len(u), N))
        for _ in range(3):
            self.seen.append(torch.stack(links := [b.softmax(1) for b in logits], 1))
            v = squash(sum(c[..., None] * each for c, each in zip(links, votes, strict=True)))
            logits = [b + (each * v).sum(-1) for b, each in zip(logits, votes, strict=True)]
        return v

    trace = captured(model := changed(styles.Plain, route=route)(), torch.randn(3, N, N))
    assert torch.equal(torch.cat([layer.couplings for layer in trace.values()], 2), truth(model)["layer"])


def test_a_last_layer_that_routes_only_activations():
    def forward(self, x):
        self.seen, a = [(self.weight[..., 0] @ x[..., None])[..., 0].softmax(2)], x.norm(dim=2, keepdim=True)
        return (a * self.seen[0]).sum(1) / a.sum(1)

    assert_captured_and_editable(changed(styles.Plain, forward=forward)(), torch.randn(3, N, N))


def test_em_that_normalises_again_after_its_activations():
    model = changed(styles.EM, weigh=lambda self, r, a: (w := r * a) / w.sum(2, keepdim=True))()
    assert_captured_and_editable(model, torch.randn(3, N, N))


class Clusters(nn.Module):
    def __init__(self, choose):
        super().__init__()
        self.choose, self.score = choose, nn.Linear(N, 3)

    def forward(self, x):
        self.seen = [c := self.choose(self.score(x))]
        means = (c / (c.sum(1, keepdim=True) + 1))[..., None]
        spread = (means * (x[:, :, None] - (means * x[:, :, None]).sum(1, keepdim=True)) ** 2).sum(1, keepdim=True)
        return (c[..., None] * (x[:, :, None] / (spread + 1))).sum(2)


@pytest.mark.parametrize("choose", [lambda b: b.softmax(2), lambda b: (s := b.sigmoid()) * hardest(s)])
def test_points_that_are_shared_out_among_clusters_once(choose):
    model = Clusters(choose)
    assert torch.equal(captured(model, torch.randn(2, 7, N))["layer"].couplings, truth(model)["layer"])


@pytest.mark.parametrize(("inputs", "outputs"), [(1, 3), (2, 3), (2, 1)])
@pytest.mark.parametrize("side", [1, 3])
@pytest.mark.parametrize("batch", [1, 2])
def test_axes_of_size_one(inputs, outputs, side, batch):
    class Grid(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(4, 4 * outputs, 1)

        def forward(self, x):
            u = self.conv(x.flatten(0, 1)).view(len(x), inputs, outputs, 4, side, side)
            self.seen, b = [], torch.zeros(len(x), inputs, outputs, 1, side, side)
            for _ in range(3):
                c = b.softmax(2)
                self.seen.append(c[:, :, :, 0].permute(0, 3, 4, 1, 2).squeeze((1, 2)))
                s = (u * c).sum(1) + 0.1
                b = b + F.cosine_similarity(u, s[:, None], dim=3).unsqueeze(3)
            return squash(s, 2)

    model, x = Grid(), torch.randn(batch, inputs, 4, side, side)
    assert torch.equal(captured(model, x)["layer"].couplings, truth(model)["layer"])
    assert routelens.check(model, x) == []
    assert routelens.entropy(model, x).entropy.between(0, 1).all()


@pytest.mark.parametrize("first", [lambda u: u.sum(1) / 3, lambda u: (u / 3).sum(1), lambda u: u.mT.sum(1).mT / 3])
def test_a_first_sum_without_links_is_a_step_with_uniform_links(first):
    def route(self, u):
        b, v = torch.zeros(u.shape[:3]), squash(first(u))
        for _ in range(self.iters - 1):
            b = b + (u * v[:, None]).sum(-1)
            v = squash((b.softmax(2)[..., None] * u).sum(1))
        return v

    plain, x = styles.Plain(5, 3, 2), torch.randn(N, 5, 2)
    model = changed(styles.Plain, route=route)(5, 3, 2)
    model.weight = plain.weight
    ramp = torch.rand(N, 5, 3)
    for edit in (lambda name, step, links: links, lambda name, step, links: links * ramp):
        with routelens.editing(model, edit), routelens.editing(plain, edit):
            torch.testing.assert_close(model(x), plain(x))
            torch.testing.assert_close(*(captured(each, x)["layer"].couplings for each in (model, plain)))


def test_first_links_that_are_one_row_for_all_inputs():
    def route(self, u):
        c = torch.full((u.shape[2],), 1 / u.shape[2])
        for _ in range(self.iters):
            self.seen.append(c.expand(u.shape[:3]))
            v = squash(torch.einsum("bij,bijd->bjd", u.sum((2, 3))[..., None].sigmoid() * c, u))
            c = (u * v[:, None]).sum(-1).softmax(2)
        return v

    assert_captured_and_editable(changed(styles.Plain, route=route)(5, 3, 2), torch.randn(N, 5, 2))


def test_a_step_that_is_missed_beside_others_is_warned_of(caplog):
    model = changed(styles.Plain, normalise=lambda self, b: b.softmax(2) if len(self.seen) != 1 else b.cos())()
    captured(model, torch.randn(3, N, N))
    assert "as those of other steps do" in caplog.text


def test_em_with_no_softmax_and_no_mark():
    assert_captured_and_editable(changed(styles.Marked, weigh=styles.EM.weigh)(), torch.randn(3, N, N))


def test_marks_that_pass_through_numpy_are_one_layer():
    model = changed(styles.Plain, normalise=lambda self, b: routelens.mark(torch.tensor(b.softmax(2).tolist())))()
    assert_captured_and_editable(model, x := torch.randn(3, N, N))
    assert routelens.check(model, x) == []


class SoftExperts(nn.Module):
    def __init__(self, mark=lambda links: links):
        super().__init__()
        self.mark, self.keys = mark, nn.Parameter(torch.randn(3, 2, N))
        self.experts = nn.ModuleList(nn.Linear(N, N) for _ in range(3))

    def forward(self, x):
        scores = torch.einsum("btd,esd->btes", x, self.keys).flatten(2)
        slots = (self.mark(scores.softmax(1)).mT @ x).unflatten(1, (3, 2))
        self.seen = [scores.softmax(2)]
        return self.seen[0] @ torch.cat([expert(slots[:, n]) for n, expert in enumerate(self.experts)], 1)


@pytest.mark.parametrize("style", [styles.Slots, SoftExperts])
def test_slots(style):
    assert_captured_and_editable(style(), x := torch.randn(3, 5, N), kind="slots")
    assert routelens.check(style(), x) == []


def test_the_softmax_that_fills_soft_slots_is_no_fault_when_marked():
    assert routelens.check(SoftExperts(routelens.mark), torch.randn(3, 5, N)) == []


class Gate(styles.Experts):
    """`choose` gives [tokens, experts]; `mix` applies that."""

    def forward(self, x):
        tokens = x.flatten(0, 1)
        links = self.choose(self.gate(tokens))
        self.seen = [links.unflatten(0, x.shape[:2])]
        return self.mix(links, tokens).view_as(x)

    def choose(self, scores):
        return scores.softmax(1)

    def mix(self, links, tokens):
        return torch.einsum("te,etd->td", links, torch.stack([expert(tokens) for expert in self.experts]))


def scattered(scores, values, chosen, axis=1):
    return torch.zeros_like(scores).scatter(axis, chosen, values)


def first_and_second(scores):
    p = scores.softmax(1)
    first = F.one_hot(p.argmax(1), N)
    second = F.one_hot(scores.masked_fill(first.bool(), -math.inf).argmax(1), N)
    a, b = (p * first).sum(1), torch.einsum("te,te->t", p, second.float())
    return (a / (a + b))[:, None] * first + (b / (a + b))[:, None] * second


def only_where_chosen(self, links, tokens):
    result = torch.zeros_like(tokens)
    for number, expert in enumerate(self.experts):
        rows = links[:, number] > 0
        result[rows] += links[rows, number, None] * expert(tokens[rows])
    return result


CHOICES = {
    "softmax, top 2": lambda s: scattered(s, *s.softmax(1).topk(2)),
    "top 2, softmax": lambda s: scattered(s, s.topk(2)[0].softmax(1), s.topk(2)[1]),
    "threshold": lambda s: s.masked_fill(s < s.topk(2)[0][:, 1:], -math.inf).softmax(1),
    "one more than it needs": lambda s: scattered(s, *(each[:, :2] for each in s.softmax(1).topk(3))),
    "sorted": lambda s: scattered(s, *(each[:, :2] for each in s.sigmoid().sort(descending=True))),
    "one-hot": lambda s: (p := s.softmax(1)) * F.one_hot(p.argmax(1), N),
    "first and second": first_and_second,
    "experts choose": lambda s: scattered(s, *s.softmax(1).topk(5, 0), axis=0),
    "first, and the best of the rest": lambda s: (
        (p := s.softmax(1)) * (m := F.one_hot(p.argmax(1), N)) + p * F.one_hot((p * (1 - m)).argmax(1), N)
    ),
    "sigmoid": torch.sigmoid,
    "by hand": lambda s: s.exp() / s.exp().sum(1, keepdim=True),
}
MIXES = {
    "all at once": Gate.mix,
    "in a loop": lambda self, links, x: sum(links[:, n, None] * expert(x) for n, expert in enumerate(self.experts)),
    "only where chosen": only_where_chosen,
}


@pytest.mark.parametrize("choice", CHOICES)
@pytest.mark.parametrize("mix", MIXES)
def test_a_gates_links_are_the_weights_that_it_applies(choice, mix):
    model, x = changed(Gate, choose=lambda self, s: CHOICES[choice](s), mix=MIXES[mix])(), torch.randn(3, 5, N)
    assert_captured_and_editable(model, x, kind="experts")
    with routelens.editing(model, lambda name, step, links: links.flip(-1)), routelens.capture(model) as trace:
        output = model(x)
    model(x)
    flipped = model.seen[0].flip(-1)
    torch.testing.assert_close(trace["layer"].links[0], flipped)
    torch.testing.assert_close(output, Gate.mix(model, flipped.flatten(0, 1), x.flatten(0, 1)).view_as(x))


@pytest.mark.parametrize("choice", ["softmax, top 2", "top 2, softmax", "threshold", "one-hot", "first and second"])
def test_a_gates_probabilities_are_from_before_its_choice(choice):
    model, x = changed(Gate, choose=lambda self, s: CHOICES[choice](s))(), torch.randn(3, 5, N)
    torch.testing.assert_close(captured(model, x)["layer"].probabilities, model.gate(x).softmax(-1))


def test_a_gate_with_a_map_for_each_expert():
    model = Gate()
    del model.gate
    model.maps = nn.ModuleList(nn.Linear(N, 1) for _ in range(N))
    model.gate = lambda tokens: torch.stack([each(tokens)[:, 0] for each in model.maps], 1)
    assert_captured_and_editable(model, torch.randn(3, 5, N), kind="experts")


def test_padding_that_a_gate_masks_is_not_counted():
    class Masked(Gate):
        def forward(self, x, mask):
            self.choose = lambda scores: CHOICES["top 2, softmax"](scores) * mask.view(-1, 1)
            return super().forward(x)

    model, x = Masked(), torch.randn(3, 5, N)
    padded = routelens.adapt(model, prepare=lambda x: (x, (torch.arange(5) < 2).float().repeat(len(x), 1)))
    real = routelens.adapt(model, prepare=lambda x: (x[:, :2], torch.ones(len(x), 2)))
    assert routelens.entropy(padded, x).entropy[0] == pytest.approx(routelens.entropy(real, x).entropy[0])


def test_a_noisy_gate():
    model = changed(Gate, choose=lambda self, s: (s + torch.randn_like(s) * F.softplus(s)).softmax(1))()
    assert_captured_and_editable(model, torch.randn(3, 5, N), kind="experts")


def test_gates_in_a_row_and_in_one_module():
    class Twice(styles.SparseExperts):
        def forward(self, x):
            return super().forward(super().forward(x))

    model, x, calls = nn.Sequential(styles.SparseExperts(), Twice()), torch.randn(3, 5, N), []
    with routelens.editing(model, lambda name, step, links: calls.append((name, links)) or links.roll(1, -1)):
        trace = captured(model, x)
    assert [name for name, _ in calls] == list(trace) == ["0", "1", "1#2"]
    for name, links in calls:
        assert links.shape == (3, 5, N) and torch.equal(trace[name].links[0], links.roll(1, -1))


def test_gradients_flow_through_a_gates_edit():
    model, x, scale = styles.SparseExperts(), torch.randn(3, 5, N), torch.tensor(2.0, requires_grad=True)
    plain = model(x).sum()
    [expected] = torch.autograd.grad(plain, model.gate.weight)
    with routelens.editing(model, lambda name, step, links: links * scale):
        model(x).sum().backward()
    torch.testing.assert_close(scale.grad, plain)
    torch.testing.assert_close(model.gate.weight.grad, 2 * expected)


def test_a_gates_mark_whose_result_is_dropped_cannot_be_edited():
    def choose(self, scores, leading):
        routelens.mark((p := scores.softmax(-1)).unflatten(0, leading))
        return p.topk(2)

    model = changed(styles.SparseExperts, choose=choose)()
    with pytest.raises(routelens.InputError, match="never used"), routelens.editing(model, lambda *step: step[2] / 2):
        model(torch.randn(3, N, N))


class NotRouting(nn.Module):
    """Weights of every kind that scale or mix something without routing it."""

    def __init__(self):
        super().__init__()
        self.maps = nn.ModuleList(nn.Linear(N, N) for _ in range(8))
        self.memory, self.turn = nn.GRUCell(N, N), nn.Linear(N, N * N)

    def forward(self, x):
        a, b, c, d, e, f, g, h = self.maps
        x = x * a(x.mean(1)).sigmoid()[:, None]  # squeeze and excitation
        x = b(x).sigmoid() * c(x) + x * x.square().mean(-1, keepdim=True).rsqrt()
        x = d(x).relu() @ self.turn(x.amax(1)).view(-1, N, N)
        scores = (e(x) @ x.mT).exp()
        x = scores / scores.sum(-1, keepdim=True) @ f(x)  # attention by hand
        near = (x @ x.mT).relu()
        x = near / near.sum(1, keepdim=True) @ x  # a graph convolution
        state = x[:, 0]
        for _ in range(3):  # a memory network
            state = self.memory(((x * state[:, None]).sum(-1, keepdim=True).softmax(1) * x).sum(1), state)
        return (g(x).sigmoid()[..., :1] * h(x)).sum(1) + state


def test_other_weights_are_not_taken_for_links():
    assert captured(NotRouting(), torch.randn(N, N, N), required=False) == {}


@pytest.mark.parametrize("iters", [2, 6])
def test_only_the_last_steps_are_kept(iters):
    shared = styles.Plain(iters=iters)
    model, x = nn.Sequential(shared, shared), torch.randn(3, N, N)
    whole, last = captured(model, x), captured(model, x, last_steps=2)
    for name, layer in whole.items():
        assert torch.equal(last[name].couplings[-2:], layer.couplings[-2:]) and last[name].couplings[:-2].isnan().all()
        assert torch.equal(last[name].activations, layer.activations)


def test_a_cast_to_a_tensor_class():
    model = changed(styles.Plain, squash=lambda self, s: squash(s).type(torch.FloatTensor))()
    assert_captured_and_editable(model, torch.randn(3, N, N))


@pytest.mark.parametrize("broken", ["flags_of", "path_to"])
def test_our_own_failure_is_not_blamed_on_the_model(monkeypatch, broken):
    monkeypatch.setattr(shares, broken, lambda *arguments, **options: 1 / 0)
    with pytest.raises(JobError, match=r"ZeroDivisionError.*fault in routelens and not in the model"):
        captured(styles.Plain(), torch.randn(3, N, N))


def test_an_edits_own_failure_is_left_as_it_is():
    model = styles.Plain()
    with pytest.raises(ZeroDivisionError), routelens.editing(model, lambda *step: 1 / 0):
        model(torch.randn(3, N, N))
