"""Every example in the manual, run on stand-ins for the files that it names and cut to a few images and steps."""

import os
import random
import re
import runpy
import shlex
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from experts.language import save_model_and_texts
from helpers import run_cli, shared
from PIL import Image
from tutorials import PAGES as TUTORIALS, is_like

import routelens
from routelens.analyses.analysis import ANALYSES
from routelens.cli import cli
from routelens.data.sources import find_data
from routelens.parts.landmark_model import DEBIAN_COPY
from routelens.routing import ROUTERS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
COMMAND = rf"^ *(?:torchrun [^\n]*-m )?routelens ((?:{'|'.join(cli.commands)}|largest-link)\b[^\n]*)"
EXAMPLE = re.compile(rf"```(python|toml)\n(.*?)```|{COMMAND}", re.DOTALL | re.MULTILINE)
SHORT_RUN = ["--steps", 2, "--batch-size", 4, "--limit", 32, "--validation", 0.01, "--overwrite", "--device", "cpu"]
SHOW_SHORT_RUNS = {"analyses.md", "check.md", "your-model.md"}  # so the output on these pages can be checked
NET = """
import torch
from torch import nn

class DenseCapsule(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.weight, self.iterations = nn.Parameter(0.1 * torch.randn(inputs, 10, 16, 8)), 3

    def forward(self, poses):
        votes = torch.einsum("ijdk,bik->bijd", self.weight, poses)
        logits = torch.zeros(votes.shape[:3])
        for _ in range(self.iterations):
            sums = (logits.softmax(2).unsqueeze(3) * votes).sum(1)
            length = sums.norm(dim=2, keepdim=True)
            outputs = sums * length / (1 + length**2)
            logits = logits + (votes * outputs.unsqueeze(1)).sum(3)
        return outputs.norm(dim=2)

class CapsNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.digits = DenseCapsule(98)

    def forward(self, images):
        return self.digits(images.view(len(images), 98, 8))
"""


def examples(page):
    return EXAMPLE.findall(page.read_text(encoding="utf-8").replace("\\\n", ""))


@pytest.fixture
def names(checkpoint, tmp_path, monkeypatch):
    """The variables that the examples take for granted. Their files are in the working folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ROUTELENS_DATA", str(tmp_path))
    for name in ("mnist", "fashion-mnist"):
        shutil.copytree(find_data("sample").path, name)
    Path("cifar10").mkdir()
    Path("cifar10/data_batch_1.bin").write_bytes(
        b"".join(bytes([n % 10]) + random.Random(n).randbytes(3072) for n in range(200))
    )
    shutil.copy(checkpoint, "ckpt.pt")
    for name in ("net.py", "mine.py", "layers.py"):
        Path(name).write_text(NET)
    exec(NET, foreign := {})
    torch.save(foreign["CapsNet"]().state_dict(), "state.pt")
    batches = list(routelens.Batches(routelens.load_data("sample"), 8, rows=range(16)))
    images, labels = batches[0]
    Image.fromarray(images[0, 0].numpy()).save("shoe.png")
    yield {
        "__name__": "__main__",
        "routelens": routelens,
        "model": routelens.load("ckpt.pt"),
        **dict.fromkeys(["batches", "loader", "reference"], batches),
        **{
            "images": images,
            "image": images[0],
            "labels": labels,
            "c": torch.rand(2, 3, 4),
            "r": torch.rand(2, 3, 4, 5, 6),
        },
    }
    for name in ("cosine", "gated"):
        ROUTERS.pop(name, None)
    ANALYSES.pop("largest-link", None)


@pytest.fixture(scope="module")
def face_files(tmp_path_factory):
    if not DEBIAN_COPY.exists():
        pytest.skip("needs dlib's landmark model")
    folder = tmp_path_factory.mktemp("faces")
    for name, source in [("morph", "faces"), ("animal10n", "animals")]:
        with tarfile.open(shared(f"data/{source}/{source}.tar")) as archive:
            few = [member for member in archive if member.name.endswith("00.jpg")]
            archive.extractall(folder / "photos" / name, few, filter="data")
    routelens.train(folder / "faces.pt", arch="face-caps1", data=folder / "photos", size=16, steps=2, device="cpu")
    return folder


def add_faces(face_files):
    for name in ("faces.pt", "dynamic.pt", "em.pt", "cnn.pt"):
        shutil.copy(face_files / "faces.pt", name)
    shutil.copytree(face_files / "photos", "photos")
    routelens.swap_faces("photos/morph", "swapped")
    for folder in ("images", "controls/intact"):
        shutil.copy(next(Path("swapped", folder).rglob("*.jpg")), Path("swapped", folder, "a.jpg"))


def training_tools():
    """What a user of Lightning or of the Hugging Face Trainer has already."""
    lightning, _, _ = map(pytest.importorskip, ["lightning", "tensorboard", "accelerate"])
    from foreign.families import build
    from transformers import TrainingArguments

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = routelens.load("ckpt.pt")

        def forward(self, images):
            return self.net(images)

        def training_step(self, batch):
            return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    texts = [{"input_ids": row, "labels": row} for row in torch.randint(3, 20, (8, 6))]
    arguments = TrainingArguments("trainer", max_steps=2, use_cpu=True, save_strategy="no")
    loader = torch.utils.data.DataLoader(torch.utils.data.Subset(routelens.load_data("sample"), range(16)), 8)
    return {
        "module": Module(),
        "loader": loader,
        "mixtral": build("mixtral"),
        "texts": texts,
        "training_arguments": arguments,
    }


def run(arguments):
    command, rest = arguments[0], arguments[1:]
    if command in ("demo", "figures") or (command == "reproduce" and "mine.toml" not in rest):
        cli.commands[command].make_context(command, rest)  # these run whole in tests of their own
        return
    shortened = {
        "train": [*SHORT_RUN, *(["--size", 16, "--validation", 0] if {"photos", "drawn"} & {*rest} else [])],
        "reproduce": ["--scale", "smoke", "--device", "cpu"],
        "swap-faces": [],
        "swap-parts": [],
        "score-routers": [],
    }
    status = run_cli(*arguments, *shortened.get(command, [] if "results/trace.npz" in rest else ["--limit", 8]))
    assert status == (1 if "faulty.py:Capsules" in rest else 0)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_run(page, names, request, caplog, capsys):
    if any(re.search("(?<!--)swapped|photos", code + command) for _, code, command in examples(page)):
        add_faces(request.getfixturevalue("face_files"))
    if page.name == "monitor.md":
        names |= training_tools()
    if "hf:mixtral" in str(examples(page)):
        save_model_and_texts(Path("mixtral"), Path("texts"))
    Path("autoencoder.py").write_text("from experts.test_slots import SlotAutoencoder as Net")
    for language, code, command in examples(page):
        if saved := re.match(r"# (\S+\.(?:py|toml))\n", code):  # the first line names its file
            Path(saved[1]).write_text(code, encoding="utf-8")
        elif language == "python":
            exec(code, names)
            if "Monitor(" in code:  # it outlives its own failures, so its rows must be looked at
                assert names["monitor"].table.filter(like="entropy/").notna().any(axis=None)
                assert not [line for line in caplog.messages if line.startswith("Monitor")]
        else:
            run(shlex.split(command, comments=True))
    if page.name in SHOW_SHORT_RUNS:
        printed = capsys.readouterr().out.replace(f"{Path.cwd()}{os.sep}", "")
        lines = printed.splitlines()
        for shown in re.findall(r"```text\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL):
            stretches = ("\n".join(lines[start : start + shown.count("\n")]) for start in range(len(lines)))
            assert any(is_like(stretch, shown) for stretch in stretches), printed


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md", *TUTORIALS], ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r'(?:\]\(|src=")(?!http)([^)"#]*)#?([^)"]*)', page.read_text(encoding="utf-8")):
        target = page.parent / (file or page.name)
        assert target.is_file()  # the site cannot link to a folder
        headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_api_reference_lists_every_public_name_once():
    listed = re.findall(
        r"`(\w+)`(?=,|$)", (ROOT / "docs/api.md").read_text(encoding="utf-8").partition("\n## ")[2], re.M
    )
    assert sorted(listed) == sorted(routelens.__all__)


def test_papers_are_named_by_their_authors():
    patterns = ["*.md", "docs/**/*.md", "figures/**/*.md", "analyses/*.*"]
    patterns += [f"routelens/**/*.{ending}" for ending in ("py", "toml", "html", "js")]
    files = [file for pattern in patterns for file in ROOT.glob(pattern)]
    assert [file for file in files if re.search(r"\bP[12]\b", file.read_text(encoding="utf-8"))] == []


def test_the_citation_file_has_this_version():
    assert f"\nversion: {routelens.__version__}\n" in (ROOT / "CITATION.cff").read_text(encoding="utf-8")


@pytest.mark.parametrize(("name", "script"), [("claims", "claims.py"), ("ground-truth", "ground-truth/tables.py")])
def test_the_tables_of_a_page_are_those_of_the_saved_results(name, script):
    page = (ROOT / f"docs/{name}.md").read_text(encoding="utf-8")
    for make in runpy.run_path(str(ROOT / "benchmarks" / script))["TABLES"]:
        assert make() in page
