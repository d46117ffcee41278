"""A user's analysis, from a plugin, appears wherever a built-in one does."""

import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import refusal, run_cli

import routelens
from routelens.analyses.analysis import ANALYSES

PLUGIN = '''
import pandas as pd
import routelens
from beside import LAYER


@routelens.register_analysis("largest-link")
class LargestLink(routelens.Analysis):
    """The <strongest> link of a child, on average."""

    def __init__(self, scale=1.0):
        self.scale, self.total, self.examples = scale, 0.0, 0

    def update(self, batch):
        self.total += self.scale * batch.trace[LAYER].links[-1].amax(-1).mean(1).sum().item()
        self.examples += len(batch)

    def table(self):
        return pd.DataFrame({"layer": [LAYER], "largest": [self.total / self.examples]})
'''


@pytest.fixture(autouse=True)
def plugin(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("mine").mkdir()
    Path("mine/largest.py").write_text(PLUGIN)
    Path("mine/beside.py").write_text('LAYER = "classes"')
    yield ["--plugin", "mine/largest.py"]
    ANALYSES.pop("largest-link", None)
    sys.modules.pop("beside", None)


def by_hand(checkpoint):
    model = routelens.load(checkpoint)
    with routelens.capture(model) as trace, torch.no_grad():
        model(torch.from_numpy(routelens.load_data("sample").images))
    return trace["classes"].links[-1].amax(-1).mean().item()


def test_it_is_a_command(plugin, checkpoint, capsys):
    assert "No such command" in refusal(capsys, "largest-link", "--model", checkpoint)
    assert "did you mean 'largest-link'" in refusal(capsys, "largest-lnk", *plugin, "--model", checkpoint)
    assert run_cli("largest-link", *plugin, "--model", checkpoint, "--option", "scale=2", "--iters", "1,3") == 0
    table = pd.read_csv("results/largest-link.csv")
    assert list(table) == ["layer", "iterations", "largest", "model", "data"]
    assert table.largest.tolist() == pytest.approx([0.2, 2 * by_hand(checkpoint)])
    assert run_cli("analyze", "largest-link", "entropy", *plugin, "--model", checkpoint, "--by", "correct") == 0
    assert pd.read_csv("results/largest-link.csv").correct.tolist() == [False, True]
    assert Path("results/largest-link.png").exists()


def test_it_is_in_the_report(plugin, checkpoint):
    assert run_cli("report", *plugin, "--model", checkpoint, "--iters", 3, "--limit", 20, "--by", "correct") == 0
    page = Path("results/report.html").read_text(encoding="utf-8")
    assert "<h2>largest-link</h2>" in page and "largest-link, by correct" in page and "&lt;strongest&gt;" in page
    assert {"largest-link.csv", "entropy_by_group.csv"} <= {path.name for path in Path("results").iterdir()}


def test_it_is_in_the_history_and_in_a_study(plugin):
    Path("s.toml").write_text(
        'data = "sample"\nmetrics = ["largest-link", "measures.dyr"]\n'
        '[settings]\narch = "capsnet-small"\nsteps = 3\nseeds = 1\n[models]\na = {}'
    )
    # From a script with no guard around it, as a user would write one.
    Path("script.py").write_text(
        "import routelens\nprint(routelens.reproduce('s.toml', plugins='mine/largest.py', device='cpu'))"
    )
    printed = subprocess.check_output([sys.executable, "script.py"], text=True)
    assert printed.strip() == "{'s': <StudyResults: s; 1 measurements>}"
    [checkpoint] = Path("runs").glob("*/ckpt.pt")
    [run] = routelens.load_results("figures/s-quick").runs.to_dict("records")
    recorded = routelens.load(checkpoint).info["history"][-1]["largest-link.largest/classes"]
    assert run["largest-link"] == pytest.approx(recorded) == pytest.approx(by_hand(checkpoint))
    assert run["measures.dyr"] == pytest.approx(
        routelens.measures(routelens.load(checkpoint), routelens.load_data("sample")).dyr.item()
    )


def test_its_fault_is_named_and_ends_no_training(plugin, checkpoint, capsys):
    Path("mine/beside.py").write_text('LAYER = "absent"')
    assert "largest.py:15: KeyError" in refusal(capsys, "largest-link", *plugin, "--model", checkpoint)
    assert (
        run_cli("train", *plugin, "--arch", "capsnet-small", "--steps", 2, "--record-every", 1, "--validation", 0.01)
        == 0
    )
    assert capsys.readouterr().err.count("goes on without recording largest-link") == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, x: routelens.analyze(model, x, "entorpy"), "did you mean 'entropy'"),
        (lambda model, x: routelens.measures(model, x, ded=0.1), "did you mean 'dead'"),
        (lambda model, x: routelens.entropy(model, x, by="lable"), "did you mean 'label'"),
        (lambda model, x: routelens.entropy(model, x, by="correct"), "needs labels"),
        (lambda model, x: routelens.entropy(model, x, 2, iterations=3), "only one of them"),
        (lambda model, x: routelens.register_analysis("entropy")(routelens.Analysis), "built-in"),
        (lambda model, x: routelens.register_analysis("../x"), "letters, digits and hyphens"),
    ],
)
def test_mistakes(call, message, checkpoint):
    with pytest.raises(routelens.InputError, match=message):
        call(routelens.load(checkpoint), torch.rand(2, 1, 28, 28))


def test_objects_print_short(checkpoint):
    model, data = routelens.load(checkpoint), routelens.load_data("sample")
    batches = routelens.Batches(data, rows=range(4))
    with routelens.capture(model) as trace:
        model(data.take(batches.rows)[0])
    results = routelens.analyze(model, batches)
    for each in (model, data, batches, trace, results, results["entropy"], routelens.adapt(model)):
        assert len(repr(each)) < 120


def test_the_public_names_have_types(tmp_path):
    mypy = pytest.importorskip("mypy.api")
    Path("use.py").write_text(
        "import routelens\nroutelens.entorpy\nroutelens.capture()\nroutelens.load_data('a').classes"
    )
    root = Path(routelens.__file__).parents[1]
    skipped = ",".join(f"{name}.*" for name in ["torch", "pandas", "numpy", "matplotlib", "scipy", "transformers"])
    Path("mypy.ini").write_text(
        f"[mypy]\nmypy_path = {root}\nfollow_imports = silent\n"
        f"[mypy-{skipped}]\nfollow_imports = skip\nfollow_imports_for_stubs = true"
    )
    errors = [line for line in mypy.run(["use.py"])[0].splitlines() if ": error:" in line]
    assert len(errors) == 2 and 'maybe "entropy"' in errors[0] and "Missing positional" in errors[1]
    assert all(getattr(routelens, name).__doc__ for name in routelens.__all__)


@pytest.mark.parametrize("given", [{"iters": {"entropi": 5}}, {"by": {"entropi": "label"}}])
def test_a_misspelt_name_among_the_counts_or_groups_is_refused(checkpoint, given):
    with pytest.raises(routelens.InputError, match="did you mean 'entropy'"):
        routelens.analyze(routelens.load(checkpoint), torch.rand(2, 1, 28, 28), ["entropy"], **given)
