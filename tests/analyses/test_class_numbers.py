"""A data set carries its own class numbers and its own test-time moves, for every model and interface."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
import twins
from helpers import refusal, run_cli
from PIL import Image
from torch.utils.data import DataLoader

import routelens
from routelens.data.sources import find_data


@pytest.fixture
def digits(checkpoint, tmp_path, monkeypatch):
    """The sample stands in for MNIST, and the checkpoint for a model of its ten digits."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ROUTELENS_DATA", str(tmp_path))
    shutil.copytree(find_data("sample").path, "mnist")
    monkeypatch.setattr("routelens.data.idx.FINGERPRINTS", {})
    model = routelens.load(checkpoint)
    model.task = routelens.Task(tuple("0123456789"), (1, 28, 28), 28)
    model.info |= {"data_name": "mnist"}
    routelens.save(model, "digits.pt")
    torch.save(model.state_dict(), "state.pt")
    return model


def accuracies(model, data, **options):
    """By each way in: a checkpoint and a model of one's own, in Python and on the command line."""
    loaded, found = routelens.load_data(data, **options), []
    for each in (model, twins.twin_of(model)):
        found += [routelens.evaluate(each, given).accuracy.item() for given in (loaded, DataLoader(loaded, 100))]
    routelens.save(model, "this.pt")
    torch.save(model.state_dict(), "this-state.pt")
    for named in (
        ["this.pt"],
        [
            f"{twins.__file__}:CapsNet",
            "--weights",
            "this-state.pt",
            "--model-arg",
            f"classes={len(model.task.classes)}",
        ],
    ):
        assert run_cli("evaluate", "--model", *named, "--data", data) == 0
        found.append(pd.read_csv("results/evaluation.csv").accuracy.item())
    return found


def by_hand(model, images, labels):
    with torch.no_grad():
        return (model(torch.as_tensor(images)).argmax(-1).numpy() == labels).mean()


def three_classes():
    sample = routelens.load_data("sample")
    chosen = np.isin(sample.labels, (3, 5, 8))
    images, labels = sample.images[chosen], sample.labels[chosen]
    np.savez("some.npz", x_train=images, y_train=labels, x_test=images, y_test=labels)
    return images, labels


def test_three_of_ten_classes_keep_their_numbers(digits):
    images, labels = three_classes()
    assert routelens.load_data("some.npz").labels.tolist() == labels.tolist()
    assert (right := by_hand(digits, images, labels)) > 0.5
    assert accuracies(digits, "some.npz") == pytest.approx([right] * 6)


def test_a_model_of_those_three_classes_scores_the_same_each_way(digits):
    images, labels = three_classes()
    model = routelens.train("three.pt", arch="capsnet-small", data="some.npz", steps=40, device="cpu")
    assert (right := by_hand(model, images, np.searchsorted([3, 5, 8], labels))) > 0.8
    assert accuracies(model, "some.npz") == pytest.approx([right] * 6)
    assert routelens.evaluate(model, (images, labels)).accuracy.item() == pytest.approx(right)
    assert routelens.evaluate(model, routelens.load_data("some.npz"), by="label").label.tolist() == [3, 5, 8]
    with pytest.raises(routelens.InputError, match="has the class '0', but the model has only: 3, 5, 8"):
        routelens.evaluate(model, (images, np.searchsorted([3, 5, 8], labels)))


@pytest.mark.parametrize(("name", "side"), [("mnist-rotated", 28), ("mnist-translated", 36)])
def test_a_named_set_is_moved_for_everyone(digits, name, side):
    plain, moved = routelens.load_data("mnist"), routelens.load_data(name)
    assert moved.images.shape[1:] == (1, side, side)
    margin = (side - 28) // 2
    right = by_hand(digits, moved.images[..., margin : side - margin, margin : side - margin], moved.labels)
    assert right < by_hand(digits, plain.images, plain.labels) - 0.05
    assert accuracies(digits, name) == pytest.approx([right] * 6)
    assert str(moved.moves) in pd.read_csv("results/evaluation.csv").data.item()


def test_grey_image_files_suit_a_grey_model(digits, tmp_path):
    sample = routelens.load_data("sample")
    for row in range(60):
        for split in ("train", "test"):
            (folder := tmp_path / "png" / split / str(sample.labels[row])).mkdir(parents=True, exist_ok=True)
            Image.fromarray(sample.images[row, 0]).save(folder / f"{row}.png")
    assert accuracies(digits, "png") == pytest.approx([by_hand(digits, sample.images[:60], sample.labels[:60])] * 6)


def test_other_classes_than_the_models_are_named(digits, capsys, monkeypatch):
    monkeypatch.setattr("routelens.data.idx.FINGERPRINTS", {"e6a6f9f547f48296": "sample"})
    given = ["--model", "digits.pt", "--data", "sample", "--limit", 10]
    assert "classes of sample (T-shirt/top, " in refusal(capsys, "evaluate", *given)
    assert run_cli("intervene", *given, "--kind", "uniform") == 0
    assert "are not the model's (0, 1, 2, ... 9)" in capsys.readouterr().err
    assert pd.read_csv("results/interventions.csv").accuracy.isna().all()


class Echo(torch.nn.Module):
    def forward(self, scores):
        return scores


def test_several_labels_for_an_example():
    scores = torch.tensor([[0.9, 0.8, 0.1, 0.0], [0.9, 0.1, 0.4, 0.0], [0.6, 0.7, 0.8, 0.0]])
    first, second = torch.tensor([1, 0, 0]), torch.tensor([0, 2, 1])
    for given in [(scores, first, second), [(scores, torch.stack([first, second], 1))]]:
        table = routelens.evaluate(Echo(), given, by="example")
        assert table.accuracy.tolist() == [1, 1, 0]  # the two best scores must be those classes
    present = torch.tensor([[1, 1, 0, 0], [1, 0, 1, 0], [1, 1, 1, 0]])
    for each in (scores, scores.logit(1e-3)):
        table = routelens.evaluate(Echo(), (each, present), by="label")
        assert table[["label", "accuracy"]].to_numpy().tolist() == [["0+1", 1], ["0+1+2", 1], ["0+2", 0]]


def test_labels_that_change_their_form_are_refused():
    scores = torch.rand(1, 3)
    with pytest.raises(routelens.InputError, match="looked like one-hot"):
        routelens.evaluate(Echo(), [(scores, torch.tensor([[0, 1, 0]])), (scores, torch.tensor([[1, 1, 0]]))])
    with pytest.raises(routelens.InputError, match="whole class numbers"):
        routelens.evaluate(Echo(), [(scores, torch.tensor([1]), torch.tensor([0.5]))])


def test_a_mask_is_not_taken_for_labels():
    tokens, mask = torch.tensor([[5, 7, 0], [4, 9, 2]]), torch.tensor([[1, 1, 0], [1, 1, 1]])
    with pytest.raises(routelens.InputError, match="could be a mask or labels"):
        routelens.evaluate(Echo(), [(tokens, mask)])
