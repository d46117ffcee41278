import json

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import refusal, run_cli, untrained
from PIL import Image

import routelens
from routelens.analyses.compositionality import compositionality
from routelens.analyses.interventions import intervene
from routelens.analyses.measures import measures
from routelens.capture.opening import record
from routelens.cli.commands import demo
from routelens.csv_files import write_csv
from routelens.parts.layout import FOLDERS, output_path
from routelens.parts.manifest import manifest_table
from routelens.parts.photo import PhotoResult
from routelens.report.build import build_report, report_on


def test_one_reading_gives_the_tables_of_the_separate_analyses():
    model = untrained("caps1", "attention", size=8, classes=3)
    batches = [(torch.rand(size, 1, 8, 8), torch.arange(size) % 3) for size in (5, 2)]
    reference = [torch.rand(3, 1, 8, 8)]
    tables = report_on(model, iter(batches), iter(reference), iters="1,4").tables
    for name, expected in {
        "polarization": routelens.polarization(model, batches, "1,4"),
        "entropy": routelens.entropy(model, batches, "1,4"),
        "agreement": routelens.agreement(model, batches),
        "evaluation": routelens.evaluate(model, batches),
        "measures": measures(model, batches),
        "interventions": intervene(model, batches, reference),
    }.items():
        keys = [key for key in ("layer", "iterations") if key in expected]
        ours, theirs = (table.sort_values(keys, kind="stable", ignore_index=True) for table in (tables[name], expected))
        pd.testing.assert_frame_equal(ours, theirs, obj=name)


def test_a_further_image_goes_through_the_stem_once(checkpoint):
    model, seen = routelens.load(checkpoint), []
    model.stem[0].register_forward_hook(lambda layer, inputs, output: seen.append(len(output)))
    batch, totals = (torch.rand(4, 1, 28, 28), torch.arange(4)), []
    for count in (1, 3):
        seen.clear()
        report_on(model, [batch] * count, [batch])
        totals.append(sum(seen))
    assert totals[1] - totals[0] == 8


def test_what_does_not_apply_is_named(checkpoint):
    result = report_on(routelens.load(checkpoint), torch.rand(3, 1, 28, 28), iters=2)
    assert set(result.left_out) == {"evaluate", "agreement", "matched, frozen and shuffled links"}
    assert "needs labels" in result.left_out["agreement"]
    assert result.tables["interventions"].flipped.notna().all()


def test_wrong_labels_and_spent_batches_are_refused(checkpoint):
    model, batches = routelens.load(checkpoint), [(torch.rand(1, 1, 28, 28), torch.tensor([10]))]
    with pytest.raises(routelens.InputError, match="label 10"):
        build_report(model, batches)
    with pytest.raises(routelens.InputError, match="more than once"):
        build_report({"a": model, "b": model}, iter(batches))


def test_checkpoints_are_compared(checkpoint, tmp_path, capsys):
    capsnet = routelens.load(checkpoint)
    cnn = routelens.build("cnn3", routelens.Task(capsnet.task.classes, (1, 28, 28), 32))
    routelens.save(cnn, tmp_path / "ckpt.pt")  # the same file name as the other
    arguments = ("--data", "sample", "--limit", 30, "--iters", 3, "--out", tmp_path / "out", "--json")
    assert run_cli("report", "--model", checkpoint, tmp_path / "ckpt.pt", *arguments) == 0
    first, second = json.loads(capsys.readouterr().out)
    assert [first["model"], second["model"]] == [str(checkpoint), str(tmp_path / "ckpt.pt")]
    assert first["accuracy"] > 0.5 > second["accuracy"]
    assert second["entropy"] is None
    assert first["entropy"] == pytest.approx(pd.read_csv(tmp_path / "out/model1/entropy.csv").entropy.item())
    flipped = pd.read_csv(tmp_path / "out/model1/interventions_flipped.csv")
    assert len(flipped)
    np.testing.assert_array_equal(flipped.label, routelens.load_data("sample").labels[flipped.image])
    assert "<h2>Comparison</h2>" in (tmp_path / "out/report.html").read_text()
    assert "no checkpoint" in refusal(capsys, "report", "--model", checkpoint, "absent.pt", *arguments)


def test_the_demo_ends_in_the_report(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(demo.MODELS["ckpt"], "epochs", 1)
    monkeypatch.setitem(demo.MODELS, "scenes", demo.MODELS["scenes"] | {"steps": 2, "validation": 0.001})
    assert run_cli("demo", "--out", tmp_path, "--device", "cpu") == 0
    printed = capsys.readouterr()
    assert f"Wrote {tmp_path / 'report.html'}" in printed.out.splitlines()
    assert printed.out.count("Does this model need its routing?") == 2 and "entropy" not in printed.out + printed.err
    for name in ("polarization", "entropy", "agreement", "interventions", "measures"):
        assert all((tmp_path / f"{name}.{kind}").stat().st_size for kind in ("csv", "png", "pdf"))
    assert pd.read_csv(tmp_path / "comparison.csv").model.tolist() == ["capsnet-small", "scene-caps"]
    assert all((tmp_path / "scenes" / name).exists() for name in ("recovery.csv", "parse_tree.png"))
    assert pd.read_csv(tmp_path / "entropy.csv").iterations.tolist() == list(range(1, 11))
    accuracy = routelens.load(tmp_path / "ckpt.pt").info["history"][-1]["accuracy"]
    assert f"it gets {accuracy:.1%} of" in (tmp_path / "report.html").read_text()


def test_a_saved_trace_gives_what_needs_no_model(checkpoint, tmp_path):
    model, batches = routelens.load(checkpoint), [(torch.rand(3, 1, 28, 28), torch.arange(3))]
    stored, live = report_on(record(model, batches, tmp_path / "trace.npz")), report_on(model, batches, iters="1..3")
    assert set(live.tables) - set(stored.tables) == {"findings", "interventions", "interventions_flipped", "parse_tree"}
    for name, table in stored.tables.items():
        pd.testing.assert_frame_equal(table, live.tables[name], obj=name, atol=1e-6)


def test_swapped_faces_get_their_test_and_their_trees(tmp_path):
    random, outcomes = np.random.default_rng(0), []
    for name in ("a.png", "b.png", "c.png"):
        files = {kind: output_path(name, kind, "png") for kind in FOLDERS}
        for file in files.values():
            (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(random.integers(256, size=(20, 20, 3), dtype=np.uint8)).save(tmp_path / file)
        outcomes.append(PhotoResult(name, pairs="nose:mouth", donor="d.png", digest=name[0] * 64, files=files))
    write_csv(manifest_table(outcomes), tmp_path / "manifest.csv")
    model = untrained("capsnet-small", size=18, channels=3, classes=2)
    report = build_report(model, torch.rand(2, 3, 18, 18), iters=3, swapped=tmp_path, face_options={"face_class": 1})
    result = report.surveys["Network"]
    pd.testing.assert_frame_equal(result.tables["compositionality"], compositionality(model, tmp_path, face_class=1))
    [derived] = result.results["parse_tree"].parts.values()
    titles = ["the first face tested (a.png)", "the same face, swapped"]
    assert [(tree.title, tree.label) for tree in derived.trees] == [(title, "1") for title in titles]
    assert [each["title"] for each in result.explorer["examples"][:2]] == titles
    assert "3 faces" in report.html


def test_a_collapsed_run_is_the_first_finding(checkpoint, tmp_path):
    model, batches = routelens.load(checkpoint), [(torch.rand(2, 1, 28, 28), torch.arange(2))]
    assert "collapsed" not in build_report(model, batches, iters=2).findings["Network"]
    model.info["collapsed"] = True
    report = build_report({"live": model, "saved": record(model, batches, tmp_path / "t.npz", 2)}, batches, iters=2)
    assert [next(iter(each)) for each in report.findings.values()] == ["collapsed", "collapsed"]
    assert report.comparison.collapsed.all()
    assert report.answers["live"]["Does this model need its routing?"].startswith("Cannot tell")
    assert report.html.index("This run collapsed") < report.html.index('id="explorer"')
