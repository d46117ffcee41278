"""The scenes hold what their labels and parents say, and bad options are refused."""

import numpy as np
import pytest
import torch
from helpers import refusal
from numpy.random import RandomState

import routelens
from routelens.data.scenes import GROUPS, OBJECTS, Scenes


def drawn(count=300, **options):
    return Scenes(**options).draw(count, RandomState(0))


def shapes_of(scenes, owners, kind, size):
    """For each scene that shows `kind`, its parts' places and directions in the frame of one of them."""
    parts = scenes.stored[owners == kind].reshape(-1, size, 10)
    parts = np.take_along_axis(parts, parts[..., 4:].argmax(-1).argsort(1)[..., None], 1)
    places, directions = parts[..., 0] + 1j * parts[..., 1], parts[..., 2] + 1j * parts[..., 3]
    return np.hstack([places - places[:, :1], directions]) / directions[:, :1]


def test_a_real_object_is_a_rigid_copy_of_its_kind_and_a_decoy_is_not():
    real, decoys = drawn(noise=0, clutter=3), drawn(noise=0, objects=1, decoys=1)
    for kind in range(8):
        np.testing.assert_array_equal((real.parents["parents"] == kind).sum(1), 4 * real.labels[:, kind])
        shapes = shapes_of(real, real.parents["parents"], kind, 4)
        assert len(shapes) > 50 and np.abs(shapes - shapes[0]).max() < 1e-5
        same_parts = real.stored[real.parents["parents"] == kind][:4, 4:].sum(0) == decoys.stored[..., 4:].sum(1)
        fakes = shapes_of(decoys, same_parts.all(1)[:, None].repeat(4, 1), True, 4)
        assert len(fakes) > 15 and np.abs(fakes - shapes[0]).max(1).min() > 0.1
    assert real.stored.shape == (300, 19, 10) and not decoys.labels.any()


def test_the_default_scenes_have_the_stated_noise_and_share_of_decoys():
    scenes, clean = drawn(2000), drawn(2000, noise=0)
    assert scenes.stored.shape == (2000, 16, 10)
    assert (scenes.stored - clean.stored)[..., :4].std() == pytest.approx(0.07, rel=0.02)
    assert scenes.labels.sum(1).mean() / 4 == pytest.approx(0.6, abs=0.02)
    parents = scenes.parents["parents"][scenes.labels.sum(1) == 4]
    assert (parents[:, 0] == parents[:, 1]).mean() == pytest.approx(3 / 15, abs=0.07)  # the order tells nothing


def test_a_group_is_its_two_objects_at_a_fixed_distance():
    scenes = drawn(noise=0, levels=2)
    assert scenes.classes == OBJECTS + GROUPS
    for number, name in enumerate(GROUPS):
        shown, members = scenes.labels[:, 8 + number], [OBJECTS.index(each) for each in name]
        expected = shown[:, None] & np.isin(range(8), members)
        np.testing.assert_array_equal(scenes.parents["parents/groups"] == number, expected)
        owners = np.where(shown[:, None], scenes.parents["parents"], -1)
        first, second = (scenes.stored[owners == each].reshape(-1, 4, 10)[..., :2].mean(1) for each in members)
        assert len(first) > 10 and np.linalg.norm(first - second, axis=1).std() < 1e-5


@pytest.mark.parametrize("levels", [1, 2])
def test_unseen_combinations_are_never_in_seen_scenes(levels):
    seen, unseen = (drawn(decoys=0, levels=levels, combinations=each).labels for each in ("seen", "unseen"))
    assert not seen[:, [0, 4]].all(1).any() and unseen[:, [0, 4]].all()
    assert seen.any(0).all()


def test_a_split_is_fixed_by_its_name_and_seed():
    test, again, other = (routelens.load_data(name) for name in ("scenes", "scenes:seed=0", "scenes:seed=1"))
    assert test.digest == again.digest != other.digest
    assert not np.isin(test.stored[:, 0, 0], routelens.load_data("scenes", "train").stored[:4000, 0, 0]).mean() > 0.01
    parts, labels = next(iter(torch.utils.data.DataLoader(test, 3)))
    assert parts.shape == (3, 16, 10) and labels.equal(torch.from_numpy(test.labels[:3]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--data scenes:objects=9", "objects must be from 1 to 8, not 9"),
        ("--data scenes:objects=2.5", "objects must be a whole number"),
        ("--data scenes:noise=nan", "noise must be from 0 to 10"),
        ("--data scenes:object=3", "did you mean 'objects'"),
        ("--data scenes:7", "NAME=VALUE"),
        ("--data scene:objects=3", "did you mean 'scenes'"),
        ("--data scenes:levels=2,objects=3", "objects must be even"),
        ("--data scenes:objects=8,combinations=seen", "no scene with objects=8 is seen"),
        ("--data scenes:objects=1,decoys=1", "all of one class"),
        ("--data scenes:objects=1 --arch cnn1", "give --arch, one of: scene-caps"),
        ("--data sample", "scene-caps takes sets of parts, but the data holds images"),
        ("--data scenes:objects=1 --loss softmax-margin", "may show several"),
        ("--data scenes:objects=1 --test-rotate 30", "test_rotate is for images"),
    ],
)
def test_a_bad_option_gets_one_line(arguments, message, tmp_path, capsys):
    assert message in refusal(capsys, "train", "--arch", "scene-caps", *arguments.split(), "--out", tmp_path / "m.pt")
