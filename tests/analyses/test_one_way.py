"""Every analysis gives the same table, whichever way the model and the data come in."""

import numpy as np
import pandas as pd
import pytest
import torch
import twins
from helpers import run_cli
from torch.utils.data import DataLoader, Subset

import routelens
from routelens.analyses.analysis import find_analysis
from routelens.analyses.catalogue import built_in_analyses
from routelens.data.dataset import at_most

ROWS = at_most(np.arange(600), 14)
REFERENCE_ROWS = at_most(np.arange(2400), 256)
NAMES = list(built_in_analyses())
OPTIONS = {"robustness": {"changes": ["affine", "pgd"], "steps": 2}}  # all of it takes too long


@pytest.fixture(scope="module")
def folder(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ways")
    torch.save(routelens.load(checkpoint).state_dict(), folder / "state.pt")
    assert run_cli("capture", "--model", checkpoint, "--limit", len(ROWS), "--out", folder) == 0
    return folder


def in_python(name, model, batch_size, by=None, rows=ROWS):
    options = {"reference": routelens.Batches(routelens.load_data("sample", "train"), batch_size, REFERENCE_ROWS)}
    batches = routelens.Batches(routelens.load_data("sample"), batch_size, rows)
    return routelens.analyze(model, batches, name, by=by, **options if name == "intervene" else OPTIONS.get(name, {}))[
        name
    ]


def assert_same(found, expected):
    found = found.drop(columns=["model", "data"], errors="ignore")
    # A few links lie within rounding of a bin's edge, or of a tie, and a region's edge may move by a pixel.
    loose = [name for name in ("count", "x", "y", "width", "height") if name in expected]
    pd.testing.assert_frame_equal(found[loose], expected[loose], check_dtype=False, atol=2, rtol=0)
    pd.testing.assert_frame_equal(found.drop(columns=loose), expected.drop(columns=loose), check_dtype=False, atol=2e-4)


@pytest.mark.parametrize("name", NAMES)
def test_every_model_interface_and_batch_size_gives_the_same_table(name, checkpoint, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(routelens.Result, "has_figure", False)  # most of the time, and tested elsewhere
    network, trace = routelens.load(checkpoint), folder / "trace.npz"
    try:
        expected = in_python(name, network, 64).table
    except routelens.NotApplicable:
        with pytest.raises(routelens.NotApplicable):  # then it applies to no way in
            in_python(name, twins.twin_of(network), 64)
        return
    assert len(expected)

    def by_command(*model):
        iters = ["--iters", 3] * find_analysis(name).sweeps
        options = [f"--option={key}={value}" for key, value in OPTIONS.get(name, {}).items()]
        assert run_cli("analyze", name, "--model", *model, *iters, *options, "--out", tmp_path) == 0
        return pd.read_csv(tmp_path / f"{find_analysis(name).file_name}.csv")

    data = ["--data", "sample", "--limit", len(ROWS)]
    for size in (5, 64):
        assert_same(in_python(name, network, size).table, expected)
        assert_same(in_python(name, twins.twin_of(network), size).table, expected)
        assert_same(by_command(checkpoint, *data, "--batch-size", size), expected)
        own = [f"{twins.__file__}:CapsNet", "--weights", folder / "state.pt"]
        assert_same(by_command(*own, *data, "--batch-size", size), expected)
    if name in ("intervene", "parse-tree", "robustness", "gradients"):
        with pytest.raises(routelens.NotApplicable, match="must run the model"):
            in_python(name, routelens.load_trace(trace), 64)
    else:
        assert_same(in_python(name, routelens.load_trace(trace), 64).table, expected)
        assert_same(by_command(trace), expected)


def applies(name, network):
    return name in routelens.analyze(network, routelens.load_data("sample").take(ROWS), name, skip=True)


@pytest.mark.parametrize("name", NAMES)
def test_partial_results_merge_and_groups_are_the_analyses_of_their_examples(name, checkpoint):
    network, labels = routelens.load(checkpoint), routelens.load_data("sample").labels
    if not applies(name, network):
        pytest.skip("it does not apply to a CapsNet")
    whole, first, second = (in_python(name, network, 4, rows=rows) for rows in (ROWS, ROWS[:5], ROWS[5:]))
    assert_same(first.merge(second).table, whole.table)
    assert_same(first.merge(second).table, whole.table)  # merging has changed neither

    grouped = in_python(name, network, 4, by="label")
    assert sorted(set(grouped.table.label)) == sorted(set(labels[ROWS]))
    label = np.bincount(labels[ROWS]).argmax()
    alone = in_python(name, network, 64, rows=ROWS[labels[ROWS] == label]).table
    assert_same(grouped.table.query("label == @label").drop(columns="label").reset_index(drop=True), alone)
    assert "label" in grouped.summary and grouped.plot().axes


def test_several_analyses_share_one_pass(checkpoint):
    model, seen = routelens.load(checkpoint), []
    model.stem[0].register_forward_hook(lambda layer, inputs, output: seen.append(len(output)))
    batches = iter(routelens.Batches(routelens.load_data("sample"), 7, ROWS))
    results = routelens.analyze(model, batches, ["entropy", "polarization", "agreement", "evaluate"], iters="1..4")
    assert seen == [7, 7]
    assert all(sorted(set(each.table.iterations)) == [1, 2, 3, 4] for each in results.values())


def test_torchs_data_classes_work_in_both_directions(checkpoint):
    model, data = routelens.load(checkpoint), routelens.load_data("sample")
    images, labels = data.take(ROWS)
    expected = routelens.evaluate(model, routelens.Batches(data, rows=ROWS))
    tensors = torch.utils.data.TensorDataset(images, labels)
    dicts = [{"pixels": images[:5], "labels": labels[:5]}, {"pixels": images[5:], "labels": labels[5:]}]
    one_hot = (images, torch.eye(10)[labels])
    for given in (routelens.Batches(tensors, 3), tensors, DataLoader(Subset(data, ROWS), 4), dicts, one_hot):
        for each in (model, twins.twin_of(model)):
            pd.testing.assert_frame_equal(routelens.evaluate(each, given), expected)
    assert next(iter(DataLoader(data)))[0].dtype == torch.float32  # as anyone's model takes them


def test_a_live_trace_is_a_model_with_its_batch(checkpoint):
    model, (images, _) = routelens.load(checkpoint), routelens.load_data("sample").take(ROWS)
    with routelens.capture(model) as trace:
        model(images)
    pd.testing.assert_frame_equal(routelens.entropy(trace), routelens.entropy(model, images), atol=1e-6)
    pd.testing.assert_frame_equal(
        routelens.entropy(trace, iters="1..3"), routelens.entropy(model, images, iterations="1..3"), atol=1e-6
    )
