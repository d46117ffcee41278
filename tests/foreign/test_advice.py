"""Where no routing is found, the message says what was seen, and its line works when it is pasted."""

import re

import pytest
import torch
from foreign import styles
from foreign.scripts import SHAPE, Script

import routelens

LOOP = """
u, b, self.seen = torch.einsum("ijdk,bik->bijd", self.weight, x), torch.rand(6, 5, 3), []
for _ in range(3):
    {links}
    self.seen.append(c.view(6, 5, 3))
    v = {total}
    v = v / (1 + v.norm(dim=-1, keepdim=True))
    b = b + (u * v[:, None]).sum(-1)
return v.norm(dim=-1).softmax(1)
"""
WHOLE = "(c[..., None] * u).sum(1)"
UNREAD = {
    "`tanh`": LOOP.format(links="c = b.tanh()", total=WHOLE),
    "`one_hot`": LOOP.format(links="c = F.one_hot(b.argmax(2), 3).float()", total=WHOLE),
    "`tensor`": LOOP.format(links="c = torch.tensor(b.tanh().tolist())", total=WHOLE),
    "a slice at a time": LOOP.format(
        links="c = b.softmax(2).unsqueeze(-1)  # für alle",
        total="sum((p * q).sum(1) for p, q in zip(c.split(3, 1), u.split(3, 1)))",
    ),
    "no sum weighted by them": LOOP.format(links="c = F.softmax(b, 2)", total="(c[..., None] * u).amax(1)"),
    "attention or a read-out": """
        p = self.gate(x.flatten(0, 1)).softmax(1)
        self.seen = [p.view(6, 5, 1, 3)]
        return (p @ self.weight[0].flatten(1)).view(-1, 4, 4) @ x.view(-1, 4, 1)
    """,
}


@pytest.mark.parametrize("seen", UNREAD)
def test_the_line_to_paste_works(seen, tmp_path):
    script, x = Script(tmp_path, UNREAD[seen]), torch.randn(SHAPE)
    with pytest.raises(routelens.InputError, match=seen) as refusal:
        routelens.entropy(script.model(), x, iters="1..3")
    line, code = re.search(r"write \S+:(\d+) as: (.*)", str(refusal.value)).groups()
    script.replace_line(int(line), code)
    with routelens.capture(model := script.model()) as trace:
        model(x)
    torch.testing.assert_close(trace["layer"].couplings, styles.truth(model)["layer"])


def test_a_choice_without_a_weight_is_named(tmp_path):
    forward = "return torch.stack([each(x) for each in self.experts])[self.gate(x).mean((0, 1)).argmax()]"
    with pytest.raises(routelens.InputError, match=r"chooses at \S+:15, but applies no weight"):
        routelens.check(Script(tmp_path, forward).model(), torch.randn(SHAPE))


def test_a_loop_over_examples_is_read_in_batches_of_one():
    class OneByOne(styles.Plain):
        def forward(self, x):
            return torch.cat([super(OneByOne, self).forward(each[None]) for each in x])

    model, plain, x = OneByOne(), styles.Plain(), torch.randn(3, 4, 4)
    plain.weight = model.weight
    with pytest.raises(routelens.InputError, match="batches of one example"):
        routelens.entropy(model, x)
    assert routelens.entropy(model, list(x.split(1))).entropy[0] == pytest.approx(
        routelens.entropy(plain, x).entropy[0]
    )
