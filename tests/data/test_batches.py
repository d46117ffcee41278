import numpy as np
import pytest
import torch
from torch.testing import assert_close

from routelens import Batches, InputError, load_data
from routelens.data.batches import TrainingBatches
from routelens.data.dataset import at_most
from routelens.data.transforms import Augmentation, fitted

IMAGE = torch.rand(1, 1, 8, 8, generator=torch.Generator().manual_seed(0))
TOP = 1 - 1e-7


def draws(flip=0.5, right=0.5, down=0.5, angle=0.5, brightness=0.5, contrast=0.5):
    return torch.tensor([[flip, right, down, angle, brightness, contrast]])


def test_each_move_is_what_it_says():
    assert_close(Augmentation(flip=True)(IMAGE, draws(flip=0), 8, "resize"), IMAGE.flip(-1))
    assert_close(Augmentation(rotate=90)(IMAGE, draws(angle=1), 8, "resize"), IMAGE.rot90(1, (2, 3)))
    shifted = Augmentation(shift=2)(IMAGE, draws(right=TOP, down=0), 8, "resize")
    assert_close(shifted, torch.nn.functional.pad(IMAGE[..., 2:, :-2], (2, 0, 0, 2)))
    grey = torch.full((1, 1, 8, 8), 0.5)
    assert_close(Augmentation(jitter=True)(grey, draws(brightness=1), 8, "resize"), grey * (1 + 32 / 255))
    assert_close(Augmentation(jitter=True)(IMAGE, draws(contrast=0), 8, "resize").std(), IMAGE.std() / 2)


def test_a_shifted_window_crops_real_pixels_and_a_canvas_loses_none():
    assert_close(Augmentation(shift=2)(IMAGE, draws(right=TOP, down=TOP), 4, "window"), IMAGE[..., :4, :4])
    assert_close(Augmentation(shift=2)(IMAGE, draws(right=0, down=0), 12, "window")[..., :8, :8], IMAGE)
    assert torch.equal(fitted(IMAGE, 12, "window")[..., 2:10, 2:10], IMAGE)


def test_test_time_moves_do_not_depend_on_the_batch_size():
    data = load_data("sample", shift=3, rotate=40)
    small, large = (torch.cat([images for images, _ in Batches(data, size)]) for size in (7, 600))
    assert_close(small, large)


def test_an_epoch_shows_each_image_once_and_processes_split_its_batches():
    data = load_data("sample")
    batches = TrainingBatches(data, np.arange(100, 130), 10, 0, torch.device("cpu"))
    epochs = [torch.cat([batches.at(step)[0] for step in range(start, start + 3)]) for start in (0, 3)]
    assert not torch.equal(*epochs)
    for seen in epochs:
        assert sorted(image.numpy().tobytes() for image in seen) == sorted(
            map(np.ndarray.tobytes, data.images[100:130])
        )
    for whole, half in zip(batches.at(1), batches.at(1, slice(5, 10)), strict=True):
        assert torch.equal(whole[5:], half)


def test_a_limit_draws_from_all_over_the_set():
    rows = at_most(np.arange(10_000), 200)
    assert len(rows) == 200
    assert (rows < 5000).mean() == pytest.approx(0.5, abs=0.1)


def test_grey_batches_have_the_usual_strides():
    images, _ = next(iter(Batches(load_data("sample"))))
    assert images.stride() == (784, 784, 28, 1)


@pytest.mark.parametrize("rows", [[1, 3], [1, -1], torch.tensor([False, True, False, True])])
def test_rows_are_numbers_or_a_mask(rows):
    [batch] = Batches([10, 11, 12, 13], rows=rows)
    assert batch.tolist() == [11, 13]


@pytest.mark.parametrize("rows", [[4], [0.5], [True, False]])
def test_rows_that_pick_no_example_are_refused(rows):
    with pytest.raises(InputError, match="4 examples"):
        Batches([10, 11, 12, 13], rows=rows)
