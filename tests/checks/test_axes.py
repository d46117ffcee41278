"""A softmax on the wrong axis is found in gates and slots, and those that rightly run over tokens pass."""

import re

import pytest
import torch
from foreign.scripts import SHAPE, Script

import routelens

LOOP = """
y = torch.zeros_like(x)
for number, expert in enumerate(self.experts):
    *token, rank = torch.where(chosen == number)
    y[*token] += w[(*token, rank)][:, None] * expert(x[*token])
return y
""".replace("[*token]", "[tuple(token)]")
STACK = "return (c[..., None] * torch.stack([expert(x) for expert in self.experts], -2)).sum(-2)"
SCATTER = f"\nc = torch.zeros_like(z).scatter(-1, chosen, w)\n{STACK}"
CHOICES = [
    "w, chosen = z.softmax(AXIS).topk(2)",
    "w, chosen = z.topk(2)\nw = torch.softmax(w, dim=AXIS)",
    "w, chosen = z.sigmoid().topk(2)\nw = w / w.sum(AXIS, keepdim=True)",
    "w, chosen = z.softmax(AXIS).topk(2)\nw = w / w.sum(-1, keepdim=True)",
]
GATES = [*(choice + mix for choice in CHOICES for mix in (LOOP, SCATTER)), f"c = z.softmax(AXIS)\n{STACK}"]
SLOTS = """
slots = self.weight[0, :, 0].expand(len(x), -1, -1)
keys, values = self.experts[0](x), self.experts[1](x)
for _ in range(3):
    a = torch.softmax(slots @ keys.mT, dim=-1)
    a = a + 1e-8
    slots = slots + self.experts[2]((a / a.sum(-1, keepdim=True)) @ values)
return slots
"""


def findings(script):
    torch.manual_seed(0)
    return routelens.check(script.model(), torch.randn(SHAPE))


@pytest.mark.parametrize("gate", GATES, ids=range(len(GATES)))
@pytest.mark.parametrize(
    ("tokens", "axis", "kinds"),
    [("x.flatten(0, 1)", "0", ["softmax-axis", "batch-leak"]), ("x", "1", ["softmax-axis"])],
)
def test_a_gate_that_normalises_over_its_tokens(gate, tokens, axis, kinds, tmp_path):
    script = Script(tmp_path, f"z = self.gate(x := {tokens})\n{gate.replace('AXIS', axis)}")
    found = findings(script)
    assert [each.kind for each in found] == kinds and "5 tokens, 3 experts" in found.layers[0]
    assert len({each.source for each in found}) == 1
    script.replace_line(found[0].patch.site.line, found[0].patch.code)
    assert findings(script) == []


@pytest.mark.parametrize(
    ("links", "noted"),
    [
        ("w, chosen = z.softmax(2).topk(2, 1)\nc = torch.zeros_like(z).scatter(1, chosen, w)", True),
        ("w, chosen = z.topk(2, 1)\nc = torch.zeros_like(z).scatter(1, chosen, w.softmax(1))", True),
        ("c = z.softmax(1) * torch.zeros_like(z).scatter(1, z.topk(2, 1)[1], 1.0)", True),
        ("c = z.softmax(2) * (m := F.one_hot(z.argmax(2), 3)) * (m.cumsum(1) <= 2)", False),
        ("c = z.sigmoid().movedim(2, 0)\nc = (c / c.movedim(0, 2).sum(2)).movedim(0, 2)", False),
        ("c = z.exp()\nfor axis in (1, 2, 1, 2):\n    c = c / c.sum(axis, keepdim=True)", False),
    ],
)
def test_sound_gates_that_work_along_other_axes(links, noted, tmp_path):
    found = findings(Script(tmp_path, f"z = self.gate(x)\n{links}\n{STACK}"))
    assert found == [] and "5 tokens, 3 experts" in found.layers[0]
    assert any("choose among the tokens" in note for note in found.notes) == noted


def test_a_marked_softmax_over_the_batch(tmp_path):
    marked = "routelens.mark(z.softmax(0), inputs=(), outputs=1).topk(2)"
    found = findings(Script(tmp_path, f"z = self.gate(x := x.flatten(0, 1))\nw, chosen = {marked}{LOOP}"))
    assert [each.kind for each in found] == ["softmax-axis", "batch-leak"] and "softmax" in found[1].fix


def test_slots_that_do_not_compete_are_found_through_the_offered_mark(tmp_path):
    script = Script(tmp_path, SLOTS)
    with pytest.raises(routelens.InputError, match="that is the wrong axis") as refusal:
        findings(script)
    line, code = re.search(r"write \S+:(\d+) as: (.*)", str(refusal.value)).groups()
    swapped = code.replace("inputs=2, outputs=1", "inputs=1, outputs=2")
    for pasted, words in [(swapped, "the mark calls the outputs"), (code, "over the inputs, not the outputs")]:
        script.replace_line(int(line), pasted)
        [finding] = findings(script)
        assert finding.kind == "softmax-axis" and words in finding.fault
    script.replace_line(int(line), code.replace("dim=-1", "dim=1"))
    assert (found := findings(script)) == [] and "5 tokens, 3 slots" in found.layers[0]
