"""`--model hf:FOLDER`, and text as data."""

import json
import shutil
from xml.etree import ElementTree

import pandas as pd
import pytest
import torch
from helpers import refusal, run_cli

import routelens
from routelens.cli.subject import open_model
from routelens.data import text as text_files

transformers = pytest.importorskip("transformers")
from foreign.families import build, given_to_experts  # noqa: E402


def command(name, folder, out, *more, model="model", data="texts"):
    return name, "--model", f"hf:{folder / model}", "--data", folder / data, "--out", out, *more


def real(passage):
    return passage["input_ids"][passage["attention_mask"] == 1].tolist()


def test_passages_hold_all_of_each_file(folder, tokenizer, monkeypatch):
    monkeypatch.setattr(text_files, "PIECE", 16)
    texts = routelens.load_text(folder / "texts", tokenizer, 32)
    assert texts.files == ["code.py", "prose.txt"] and all(real(each)[0] == 0 for each in texts)
    for name in texts.files:
        tokens = [token for each in texts if each["file"] == name for token in real(each)[1:]]
        assert tokenizer.decode(tokens) == (folder / "texts" / name).read_text(encoding="utf-8")


def test_files_as_people_save_them(tokenizer, tmp_path):
    (tmp_path / "a.txt").write_bytes("né\nb\n".encode())
    (tmp_path / "b.txt").write_bytes("né\r\nb\r\n".encode("utf-8-sig"))
    (tmp_path / "empty.txt").touch()
    (tmp_path / ".DS_Store").write_bytes(b"\0\xff")
    plain, windows = routelens.load_text(tmp_path, tokenizer)
    assert real(plain) == real(windows)
    for encoding in ("utf-16", "utf-16-le", "cp1252"):
        (tmp_path / "c.txt").write_bytes("né".encode(encoding))
        with pytest.raises(routelens.InputError, match=r"c\.txt is not text in UTF-8"):
            routelens.load_text(tmp_path, tokenizer)
    with pytest.raises(routelens.InputError, match="there is no text in"):
        routelens.load_text(tmp_path / "empty.txt", tokenizer)


def test_the_command_gives_the_load_of_all_and_of_each_file(folder, tokenizer, tmp_path):
    assert run_cli(*command("experts", folder, tmp_path)) == 0
    model, counts = transformers.AutoModelForCausalLM.from_pretrained(folder / "model"), []
    for file in sorted((folder / "texts").iterdir()):
        with torch.no_grad(), given_to_experts(model) as calls:
            model(**tokenizer(file.read_text(encoding="utf-8"), return_tensors="pt"))
        counts.append(torch.stack([each[:, :8].count_nonzero(0) for each in calls]))
    for name, expected in [("experts", sum(counts)), ("experts_by_file", torch.cat(counts))]:
        loads = (expected / expected.sum(1, keepdim=True)).flatten().tolist()
        assert pd.read_csv(tmp_path / f"{name}.csv").load.tolist() == pytest.approx(loads)
    assert (tmp_path / "experts_by_file.png").exists() and (tmp_path / "experts_coactivation.csv").exists()
    by_label = routelens.experts(model, routelens.load_text(folder / "texts", tokenizer), by="label")
    assert by_label.load.tolist() == pytest.approx(loads) and set(by_label.label) == {"code.py", "prose.txt"}


def test_an_encoder_and_decoder_in_bfloat16(folder, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(routelens.Result, "has_figure", False)
    build("switch_transformers", vocab_size=len(tokenizer)).save_pretrained(tmp_path / "switch")
    tokenizer.save_pretrained(tmp_path / "switch")
    more = ["experts", "intervene", "--model-arg", "dtype=bfloat16", "--option", "kinds=random", "--context", 64]
    assert run_cli(*command("analyze", folder, tmp_path, *more, model=tmp_path / "switch", data="texts/code.py")) == 0
    assert set(pd.read_csv(tmp_path / "experts.csv").tokens) == {(folder / "texts/code.py").stat().st_size + 2}
    table = pd.read_csv(tmp_path / "interventions.csv")
    assert table.kl[0] == 0 < table.kl[1:].min() and "loss" not in table and "dtype=bfloat16" in table.model[0]


def test_a_vision_model_gets_its_own_preprocessing(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**sizes, image_size=16, patch_size=8)).eval()
    model.save_pretrained(tmp_path)
    settings = {
        "image_processor_type": "ViTImageProcessor",
        "size": 16,
        "image_mean": [0.1, 0.2, 0.3],
        "image_std": [2] * 3,
    }
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    expected = model(((0.2 - torch.tensor([0.1, 0.2, 0.3])) / 2).view(1, 3, 1, 1).expand(2, 3, 16, 16)).logits
    torch.testing.assert_close(open_model(f"hf:{tmp_path}", "cpu")(torch.full((2, 1, 28, 28), 0.2)).logits, expected)


@pytest.fixture
def copied(folder, tmp_path):
    return shutil.copytree(folder / "model", tmp_path / "model")


def change(file, **settings):
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def test_code_beside_a_model_never_runs(folder, copied, tmp_path, capsys):
    (copied / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"AutoConfig": "own.Config", "AutoModel": "own.Model", "AutoModelForCausalLM": "own.Model"}
    change(copied / "config.json", auto_map=own, attn_implementation="someone/kernel")
    assert open_model(f"hf:{copied}").config._attn_implementation == "sdpa"  # transformers' own Mixtral serves
    change(copied / "config.json", model_type="own")
    assert "code of its own, which is never run" in refusal(capsys, *command("experts", folder, tmp_path, model=copied))
    assert not (tmp_path / "ran").exists()


def test_one_passage_shows_no_effect(folder, tmp_path, capsys):
    assert run_cli(*command("intervene", folder, tmp_path, "--limit", 1, "--kind", "random", "--expert", 3)) == 0
    said = capsys.readouterr().out
    assert "1 passage of" in said and "no layer is shown" in said and " most" not in said


def test_an_incomplete_folder_is_refused(folder, copied, tmp_path, capsys):
    arguments = command("experts", folder, tmp_path, model=copied)
    for file in copied.glob("tokenizer*"):
        file.unlink()
    assert "tokenizer.save_pretrained" in refusal(capsys, *arguments)
    assert f"write --model hf:{copied}" in refusal(capsys, "experts", "--model", copied, "--data", folder / "texts")
    change(copied / "config.json", num_hidden_layers=3)
    assert "of its weights" in refusal(capsys, *arguments)
    (copied / "config.json").unlink()
    assert "not a folder with a config.json" in refusal(capsys, *arguments)


@pytest.mark.parametrize(
    ("more", "complaint"),
    [
        (["--context", 300], "more than the 256 tokens"),
        (["--rotate", 10], "reads text; leave out --rotate"),
        (["--data", "nowhere"], "no text file or folder nowhere"),
        (["--model-arg", "trust_remote_code=True"], "choose from: dtype, revision"),
        (["--input-size", 8], "--input-size is for --model FILE.py:Class"),
    ],
)
def test_refusals(folder, tmp_path, capsys, more, complaint):
    assert complaint in refusal(capsys, *command("experts", folder, tmp_path, *more))


def test_the_report_colours_each_token(folder, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(routelens.Result, "has_figure", False)
    assert run_cli(*command("report", folder, tmp_path)) == 0
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Experts, by file" in page and not any(word in page for word in ("Parse tree", "a parent", "polarization"))
    assert "predicts tokens hardly better than guessing" in page
    sync_api = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    text = (folder / "texts/prose.txt").read_text(encoding="utf-8")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
    with torch.no_grad(), given_to_experts(model) as calls:
        model(**tokenizer(text, return_tensors="pt"))
    with sync_api.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium)
        tab = browser.new_context(offline=True).new_page()
        tab.goto((tmp_path / "report.html").as_uri())
        [title] = [each for each in tab.locator("[name=example] option").all_inner_texts() if "prose" in each]
        tab.select_option("[name=example]", label=title)
        for layer, given in enumerate(calls):
            tab.select_option("[name=layer]", index=layer)
            tab.wait_for_selector(".explorer[aria-busy=false]")
            passage = tab.locator(".passage").first
            assert passage.text_content() == f"<s>{text}"
            hues = "(all, name) => all.map(each => `${getComputedStyle(each)[name].match(/[0-9]+/g).slice(0, 3)}`)"
            key = tab.locator(".key button")
            numbers = (int(each.split()[0]) for each in key.all_inner_texts())
            experts = dict(zip(key.evaluate_all(hues, "borderLeftColor"), numbers, strict=True))
            shown = passage.locator("span").evaluate_all(hues, "backgroundColor")
            assert [experts[each] for each in shown] == given.argmax(1).tolist()
        with tab.expect_download() as table:
            tab.click("[name=csv]")
        tokens = pd.read_csv(table.value.path()).token.tolist()
        assert "'=" in tokens and "=" not in tokens
        with tab.expect_download() as figure:
            tab.click("[name=svg]")
        assert "</span><script>" in "".join(ElementTree.parse(figure.value.path()).getroot().itertext())
        assert tab.evaluate("self.ran") is None
