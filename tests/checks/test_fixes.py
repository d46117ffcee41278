"""Each fault is found at every seed and on its own line, and is gone once its fix is applied."""

import pytest
import torch
from foreign.scripts import SHAPE, Script

import routelens

CAPSULES = """
x = x * x.norm(dim=2, keepdim=True) / (1 + (x * x).sum(2, keepdim=True))
a, u = x.sum(2, keepdim=True).sigmoid(), torch.einsum("ijdk,bik->bijd", self.weight, x)
b = torch.zeros(6, 5, 3)
for _ in range(3):
    c = F.softmax(b, dim=2)
    c = c * a
    s = (c[..., None] * u).sum(1)
    n = (s**2).sum(-1, keepdim=True)
    v = n / (1 + n) * s / torch.sqrt(n + 1e-9)
    b = b + (u * v[:, None]).sum(-1)
return v
"""
GATE = """
scores = self.gate(x)
w, chosen = scores.softmax(-1).topk(1)
outputs = torch.stack([expert(x) for expert in self.experts], 2)
return (w[..., None] * outputs.take_along_dim(chosen[..., None], 2)).sum(2)
"""
SOFTMAX, ROOT, UPDATE = "F.softmax(b, dim=2)", "torch.sqrt(n + 1e-9)", "b = b + (u * v[:, None]).sum(-1)"
CHOICE = "w, chosen = scores.softmax(-1).topk(1)"
# The kind, the sound code, and what stands in its place. The fix is a line of code.
PATCHED = [
    ("softmax-axis", SOFTMAX, "F.softmax(b, dim=1)"),
    ("softmax-axis", SOFTMAX, "torch.softmax(b, 1) + 0 * b.sum(1, keepdim=True)"),
    ("softmax-axis", SOFTMAX, "F.softmax(b[..., None])[..., 0]"),
    ("softmax-axis", SOFTMAX, "b.exp() / b.exp().sum(-2, keepdim=True)"),
    ("squash-axis", "(s**2).sum(-1,", "(s**2).sum(1,"),
    ("squash-axis", "(s**2).sum(-1, keepdim=True)", "torch.norm(s, 2, 1, keepdim=True) ** 2"),
    ("nan-at-zero", ROOT, "torch.sqrt(n)"),
    ("nan-at-zero", ROOT, "\\\n        n.sqrt()"),
    ("nan-at-zero", ROOT, "(n**0.5 + 1e-9)"),
    ("nan-at-zero", ROOT, "s.norm(dim=-1, keepdim=True)"),
    ("not-finite", UPDATE, "b = b / b.amax(2, keepdim=True) + (u * v[:, None]).sum(-1)"),
    ("ignored-activations", "c = c * a", "c = c * a / (c * a).sum(2, keepdim=True)"),
    ("carried-state", UPDATE, "b += (u * v[:, None]).sum(-1)"),
    ("gate-cannot-learn", CHOICE, "w, chosen = scores.detach().softmax(-1).topk(1)"),
    ("gate-cannot-learn", CHOICE, f"{CHOICE}; w = w / w.sum(-1, keepdim=True)"),
    ("gate-cannot-learn", CHOICE, f"{CHOICE}; w /= w.sum(-1, keepdim=True) + 1e-20"),
]
# The fix is in words, which ask for the sound code. Last come words that it must hold.
WORDED = [
    ("batch-leak", UPDATE, f"{UPDATE}.mean(0)", "Leave out this step across the batch"),
    ("no-routing", UPDATE, "b = b + 0", "Add each vote's agreement"),
    ("dead-capsules", "self.weight, x)", "1e-5 * self.weight, x)", "Start the vote weights larger"),
    ("gate-cannot-learn", CHOICE, "w, chosen = scores.topk(1); w = w.softmax(-1)", "softmax over all the experts"),
    ("gate-cannot-learn", CHOICE, f"with torch.no_grad(): {CHOICE}", "outside torch.no_grad"),
    ("not-finite", "self.weight, x)", "self.weight.log(), x)", "above 0"),
    ("gate-collapsed", "self.gate(x)", "self.gate(x) + torch.tensor([9, 0, 0])", "no bias"),
]
SEEDS = range(3)
pytestmark = pytest.mark.filterwarnings("ignore:Implicit dimension")


def findings(script, seed):
    torch.manual_seed(seed)
    return routelens.check(script.model(), torch.randn(SHAPE))


def faulty(folder, kind, sound, fault):
    code = GATE if kind.startswith("gate") else CAPSULES
    assert code.count(sound) == 1
    code = code.replace("torch.zeros(6, 5, 3)", "self.start") if kind == "carried-state" else code
    return Script(folder, code.replace(sound, fault))


@pytest.mark.parametrize("code", [CAPSULES, GATE])
def test_the_sound_code_has_no_fault(code, tmp_path):
    assert not any(findings(Script(tmp_path, code), seed) for seed in SEEDS)


@pytest.mark.parametrize(("kind", "sound", "fault"), PATCHED)
def test_a_fix_works_when_it_is_applied(kind, sound, fault, tmp_path):
    script = faulty(tmp_path, kind, sound, fault)
    for seed in SEEDS:
        [finding] = findings(script, seed)
        assert finding.kind == kind and fault.splitlines()[0] in finding.code
    assert finding.patch.code in str(finding)
    script.replace_line(finding.patch.site.line, finding.patch.code)
    assert findings(script, 0) == []


@pytest.mark.parametrize(("kind", "sound", "fault", "words"), WORDED)
def test_a_fix_in_words_names_the_line_to_change(kind, sound, fault, words, tmp_path):
    for seed in SEEDS:
        [finding] = findings(faulty(tmp_path, kind, sound, fault), seed)
        assert finding.kind == kind and words in finding.fix
        assert (SOFTMAX if kind == "no-routing" else fault) in finding.code


def test_links_that_are_uniform_with_these_weights_get_a_note(tmp_path):
    model = Script(tmp_path, GATE.replace(".topk(1)", ".topk(3)")).model()
    for weight in model.gate.parameters():
        weight.data.zero_()
    found = routelens.check(model, torch.randn(SHAPE))
    assert found == [] and "treats all its outputs alike" in found.notes[0]


def test_a_model_that_fails_in_a_trial_is_still_checked(tmp_path):
    script = Script(tmp_path, CAPSULES.replace("return v", "assert v.any()\nreturn v").replace("dim=2)", "dim=1)"))
    found = findings(script, 0)
    assert [each.kind for each in found] == ["softmax-axis"] and "not-finite was cut short" in found.notes[0]
