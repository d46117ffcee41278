"""Rows of the history and checkpoints use batch-norm statistics that fit the weights."""

import copy

import pytest
import torch
from torch.testing import assert_close

import routelens
from routelens.training.step import Stepper

RUN = {"arch": "caps1", "size": 17, "steps": 6, "record_every": 3, "batch_size": 32, "limit": 32, "lr": 0.01}
RUN |= {"validation": 0.02, "device": "cpu"}


@pytest.mark.parametrize("arch", ["caps1", "cnn1"])
def test_at_every_row_the_model_answers_as_it_does_with_the_batchs_own_statistics(arch, tmp_path, monkeypatch):
    refit, errors = Stepper.refit_norms, []

    def gap(model, images):
        with torch.no_grad():
            stored, own = (copy.deepcopy(model).train(training)(images) for training in (False, True))
        return float((stored - own).norm() / own.norm())

    def watched(stepper):
        images = stepper.batches.at(0)[0]  # all that there are
        before = gap(stepper.model, images)
        refit(stepper)
        errors.append((before, gap(stepper.model, images), images))

    monkeypatch.setattr(Stepper, "refit_norms", watched)
    model = routelens.train(tmp_path / "m.pt", **RUN | {"arch": arch})
    assert len(errors) == len(model.info["history"]) == 2
    # What is left is torch's correction of the stored variance by n / (n - 1).
    assert all(after < before / 4 for before, after, _ in errors), [each[:2] for each in errors]
    assert gap(routelens.load(tmp_path / "m.pt"), errors[-1][2]) == pytest.approx(errors[-1][1], abs=1e-4)


def test_the_number_of_rows_changes_no_bit(tmp_path):
    often, once = (routelens.train(tmp_path / f"{n}.pt", **RUN | {"record_every": n}, shift=1) for n in (2, 6))
    assert_close(often.state_dict(), once.state_dict(), rtol=0, atol=0)


def test_a_resumed_run_ends_with_the_same_statistics(tmp_path, monkeypatch):
    unbroken, update = routelens.train(tmp_path / "unbroken.pt", **RUN, shift=1), Stepper.update

    def interrupted(stepper, step):
        if step == 4:
            raise KeyboardInterrupt
        update(stepper, step)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Stepper, "update", interrupted)
        routelens.train(tmp_path / "resumed.pt", **RUN, shift=1)
    assert (tmp_path / "resumed.partial.pt").exists()
    resumed = routelens.train(tmp_path / "resumed.pt", **RUN, shift=1)
    assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)
    assert resumed.info["history"] == unbroken.info["history"]
