"""The swap and its controls on plain arrays, and the choice of pairs."""

from collections import Counter

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from routelens.errors import InputError
from routelens.parts.layout import output_path
from routelens.parts.pairing import PARTS, Pairing, parse_pairs
from routelens.parts.swap import Box, blank_parts, paste_donor, paste_in_place, swap_parts

WIDE, TALL = Box(2, 3, 12, 6), Box(20, 10, 7, 15)


@pytest.fixture
def image():
    return np.random.default_rng(0).integers(256, size=(30, 40, 3), dtype=np.uint8)


def bilinear(patch, box):
    """PyTorch's resampling, as a reference that is independent of OpenCV."""
    planes = torch.tensor(patch).permute(2, 0, 1)[None].float()
    resized = torch.nn.functional.interpolate(planes, (box.height, box.width), mode="bilinear")
    return resized[0].permute(1, 2, 0).numpy()


def test_each_box_gets_its_partner_resized_bilinearly(image):
    swapped = swap_parts(image, [(WIDE, TALL)])
    np.testing.assert_allclose(WIDE.of(swapped), bilinear(TALL.of(image), WIDE), atol=1)
    np.testing.assert_allclose(TALL.of(swapped), bilinear(WIDE.of(image), TALL), atol=1)


@pytest.mark.parametrize("blend", [False, True])
@pytest.mark.parametrize("alter", [swap_parts, paste_in_place, blank_parts])
def test_nothing_changes_outside_the_boxes_or_in_the_input(image, alter, blend):
    original = image.copy()
    changed = (alter(image, [(WIDE, TALL)], blend=blend) != image).any(axis=2)
    for box in (WIDE, TALL):
        assert box.of(changed).mean() > 0.9
        box.of(changed)[:] = False
    assert not changed.any()
    np.testing.assert_array_equal(image, original)


def test_overlapping_boxes_are_cut_from_the_original():
    row = np.arange(6, dtype=np.uint8)[None]
    assert swap_parts(row, [((0, 0, 4, 1), (2, 0, 4, 1))]).tolist() == [[2, 3, 0, 1, 2, 3]]


def test_boxes_are_clipped_at_every_edge(image):
    outside = swap_parts(image, [((-3, -2, 8, 7), (35, 26, 20, 20))])
    np.testing.assert_array_equal(outside, swap_parts(image, [((0, 0, 5, 5), (35, 26, 5, 4))]))


def test_a_box_off_the_image_and_channels_first_are_refused(image):
    with pytest.raises(InputError, match="holds no pixel"):
        swap_parts(image, [((-9, 0, 9, 5), WIDE)])
    with pytest.raises(InputError, match="channels last"):
        swap_parts(image.transpose(2, 0, 1), [(WIDE, TALL)])


@pytest.mark.parametrize("shape", [(30, 40), (30, 40, 1), (30, 40, 4)])
def test_any_channels_and_floats(shape):
    image = np.zeros(shape, np.float32)
    WIDE.of(image)[:] = 0.25
    swapped = swap_parts(image, [(WIDE, TALL)], blend=True)
    assert (swapped.shape, swapped.dtype) == (shape, np.float32)
    assert TALL.of(swapped)[7, 3] == pytest.approx(0.25)


def test_controls(image):
    colours = [(10, 20, 30), (200, 100, 50)]
    pairs, donor = [(WIDE, TALL)], [np.full((4, 9, 3), colour, np.uint8) for colour in colours]
    round_trip = bilinear(bilinear(WIDE.of(image), TALL), WIDE)
    np.testing.assert_allclose(WIDE.of(paste_in_place(image, pairs)), round_trip, atol=2)
    assert np.abs(TALL.of(blank_parts(image, pairs)) - TALL.of(image).mean(axis=(0, 1))).max() <= 0.51
    donated = paste_donor(image, pairs, donor)
    assert (WIDE.of(donated) == colours[0]).all() and (TALL.of(donated) == colours[1]).all()


def test_blending_softens_the_seam_and_keeps_the_middle():
    image = np.zeros((40, 80), np.uint8)
    image[:, 40:] = 200
    across = swap_parts(image, [((10, 10, 20, 20), (50, 10, 20, 20))], blend=True)[20, 9:16]
    assert across.tolist() == [0, 20, 60, 100, 140, 180, 200]


def test_the_fifteen_pairings_of_six_parts_are_equally_likely():
    draws = Counter(frozenset(map(frozenset, Pairing().draw(0, f"{n}.jpg"))) for n in range(3000))
    assert len(draws) == 15
    assert all(set().union(*pairing) == set(PARTS) for pairing in draws)
    assert chisquare(list(draws.values())).pvalue > 0.001


def test_options_choose_the_parts_or_pairs():
    [pair] = Pairing(parts=("nose", "mouth", "left_eye")).draw(0, "a.jpg")
    assert set(pair) < {"nose", "mouth", "left_eye"}
    assert len(Pairing(count=2).draw(0, "a.jpg")) == 2
    assert Pairing(pairs=parse_pairs("nose:mouth")).draw(5, "a.jpg") == [("nose", "mouth")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parts": ("nose", "mout")}, "did you mean 'mouth'"),
        ({"parts": ("nose",)}, "need 2 parts"),
        ({"parts": ("nose", "mouth"), "count": 2}, "need 4 parts"),
        ({"pairs": (("nose", "mouth"), ("nose", "left_eye"))}, "named twice"),
        ({"pairs": (("nose", "mouth"),), "count": 1}, "cannot be combined"),
    ],
)
def test_impossible_pairings_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        Pairing(**options)


@pytest.mark.parametrize("image_format", ["jpg", "png"])
def test_no_two_photos_share_an_output(image_format):
    names = ["a.jpg", "a.JPG", "a.jpeg", "a.png", "a.png.jpg", "a.jpg.png", "a.png.jpg.jpg", "b/a.jpg"]
    assert len({output_path(name, "swapped", image_format) for name in names}) == len(names)


@pytest.mark.parametrize(
    ("photo", "part", "pasted"),
    [
        ((90, 90, 90), (200, 100, 50), (124, 124, 124)),
        ((200, 100, 50), (104, 104, 104), (180, 80, 30)),
        ((10, 20, 30), (200, 100, 50), (200, 100, 50)),
    ],
)
def test_a_donor_is_grey_just_where_the_photo_is(photo, part, pasted):
    image, parts = np.full((8, 8, 3), photo, np.uint8), [np.full((3, 3, 3), part, np.uint8)] * 2
    result = paste_donor(image, [((0, 0, 4, 4), (4, 4, 4, 4))], parts)
    assert (result[:4, :4] == pasted).all() and (result[:4, 4:] == photo).all()


def test_unlike_pairs_never_join_two_eyes_or_two_brows():
    draws = Counter(frozenset(map(frozenset, Pairing().draw(0, f"{n}.jpg", unlike=True))) for n in range(1000))
    assert len(draws) == 15 - 3 - 3 + 1
    assert all(len(pairing) == 3 and len({part[-3:] for part in pair}) == 2 for pairing in draws for pair in pairing)
    assert chisquare(list(draws.values())).pvalue > 0.001


def test_the_default_pairs_are_those_of_the_first_release():
    assert Pairing().draw(0, "0000.jpg") == [("right_brow", "left_brow"), ("left_eye", "nose"), ("mouth", "right_eye")]
