import gzip
import hashlib
import struct
import tarfile

import numpy as np
import pytest
import torch
from helpers import shared
from hypothesis import given, strategies as st

from routelens import InputError, load_data
from routelens.data.classes import ModelClasses
from routelens.data.norb import read_matrix
from routelens.data.sources import find_data

PIXELS = np.random.RandomState(0).randint(0, 256, (4, 3, 64, 64), np.uint8)
LABELS = [1, 0, 2, 1]


def idx_files():
    images = struct.pack(">4i", 2051, 4, 5, 6) + PIXELS[:, 0, :5, :6].tobytes()
    labels = struct.pack(">2i", 2049, 4) + bytes(LABELS)
    return {"t10k-images-idx3-ubyte": images, "t10k-labels-idx1-ubyte": labels}


def cifar_files():
    return {
        "test_batch.bin": b"".join(bytes([y]) + x[:, :32, :32].tobytes() for x, y in zip(PIXELS, LABELS, strict=True))
    }


def animal_files():
    return {"test_batch.bin": b"".join(struct.pack(">2I", 70 + n, LABELS[n]) + PIXELS[n].tobytes() for n in range(4))}


def norb_files():
    pairs = np.arange(8, dtype=np.uint8).repeat(96 * 96) * 10
    return {
        "smallnorb-5x01235-testing-dat.mat": struct.pack("<6i", 0x1E3D4C55, 4, 4, 2, 96, 96) + pairs.tobytes(),
        "smallnorb-5x01235-testing-cat.mat": struct.pack("<9i", 0x1E3D4C54, 1, 4, 1, 1, *LABELS),
    }


def folder_of(files, folder):
    folder.mkdir(exist_ok=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return folder


def test_the_sample_is_small_balanced_and_credited():
    folder = find_data("sample").path
    assert sum(path.stat().st_size for path in folder.iterdir()) < 2e6
    assert "Zalando" in (folder / "LICENSE.md").read_text(encoding="utf-8")
    assert np.bincount(load_data("sample", "train").labels).tolist() == [240] * 10
    assert load_data("sample").classes[9] == "Ankle boot"


def test_real_mnist():
    mnist = load_data("mnist", data_dir=shared("data"))
    assert mnist.images.shape == (10_000, 1, 28, 28)
    assert mnist.labels[:5].tolist() == [7, 2, 1, 0, 4]
    assert mnist.images.mean() / 255 == pytest.approx(0.1325, abs=1e-4)
    assert find_data(shared("data/mnist")).name == "mnist"


def test_real_cifar_archive_and_its_unpacked_folder(tmp_path):
    archive = shared("data/cifar10/cifar-10-binary.tar.gz")
    with tarfile.open(archive) as file:
        file.extractall(tmp_path, filter="data")
    packed = load_data(archive)
    assert np.bincount(packed.labels).tolist() == [200] * 10
    assert (packed.images.mean((0, 2, 3)) / 255).tolist() == pytest.approx([0.4914, 0.4822, 0.4465], abs=0.015)
    for path in (tmp_path, tmp_path / "cifar-10-batches-bin", archive.parent):
        assert np.array_equal(load_data(path).images, packed.images)


@pytest.mark.parametrize(
    "saved",
    [
        lambda name, data: (name, data),
        lambda name, data: (f"{name}.gz", gzip.compress(data)),
        lambda name, data: (f"{name}.gz", data),
        lambda name, data: (name.replace("-idx", ".idx"), data),
    ],
)
def test_idx_however_it_was_saved(saved, tmp_path):
    data = load_data(folder_of(dict(saved(*file) for file in idx_files().items()), tmp_path / "Zoë's data"))
    assert np.array_equal(data.images, PIXELS[:, :1, :5, :6])
    assert (data.labels.tolist(), data.classes) == (LABELS, ("0", "1", "2"))


@pytest.mark.parametrize(("files", "side", "name"), [(cifar_files, 32, "automobile"), (animal_files, 64, "lynx")])
def test_records(files, side, name, tmp_path):
    data = load_data(folder_of(files(), tmp_path))
    assert np.array_equal(data.images, PIXELS[:, :, :side, :side])
    assert (data.labels.tolist(), data.classes[1]) == (LABELS, name)


def test_smallnorb_keeps_the_two_views_of_a_toy_together(tmp_path):
    data = load_data(folder_of(norb_files(), tmp_path))
    assert np.array_equal(data.images, np.broadcast_to(np.arange(0, 80, 10).reshape(8, 1, 1, 1), (8, 1, 48, 48)))
    assert data.labels.tolist() == [1, 1, 0, 0, 2, 2, 1, 1]
    _, held_out = data.partition(0.25)
    assert len(held_out) == 2 and held_out[0] // 2 == held_out[1] // 2


def test_smallnorbs_official_label_file(tmp_path):
    official = np.array([0x1E3D4C54, 1, 24300, 1, 1, *(np.arange(24300) % 5)], "<i4").tobytes()
    assert hashlib.md5(official).hexdigest() == "fd5120d3f770ad57ebe620eb61a0b633"
    (tmp_path / "cat.mat").write_bytes(official)
    assert np.array_equal(read_matrix(tmp_path / "cat.mat", "<i4", 1), np.arange(24300) % 5)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (struct.pack(">4i", 2051, 2**31 - 1, 2**20, 2**20), "the limit is 32 GiB"),
        (struct.pack(">4i", 2051, 2**24, 28, 28), "cut short"),
        (struct.pack(">4i", 2051, 3, 1, 1) + b"abc", "3 images but 4 labels"),
        (struct.pack(">4i", 2051, 4, 1, 1) + b"abcde", "more data than its header says"),
        (gzip.compress(idx_files()["t10k-images-idx3-ubyte"])[:-6], "cut short or damaged"),
        (b"<html>", "not an IDX file"),
    ],
    ids=range(6),
)
def test_bad_idx(images, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_data(folder_of(idx_files() | {"t10k-images-idx3-ubyte": images}, tmp_path))


@pytest.mark.parametrize("files", [idx_files, cifar_files, animal_files, norb_files])
@given(which=st.integers(0, 1), place=st.integers(0, 30), junk=st.binary(max_size=4), cut=st.integers(0, 5))
def test_a_damaged_file_is_read_soundly_or_refused(files, tmp_path_factory, which, place, junk, cut):
    contents = files()
    name = sorted(contents)[which % len(contents)]
    damaged = contents[name][:place] + junk + contents[name][place + len(junk) :]
    try:
        data = load_data(folder_of(contents | {name: damaged[: len(damaged) - cut]}, tmp_path_factory.mktemp("fuzz")))
    except InputError:
        return
    assert len(data.images) == len(data.labels) > 0
    assert 0 <= data.labels.min() <= data.labels.max() < len(data.classes)


@pytest.mark.parametrize(
    ("images", "labels", "classes"),
    [
        (PIXELS, LABELS, "012"),
        (PIXELS.transpose(0, 2, 3, 1), np.array(LABELS)[:, None] + 1, "123"),
        (PIXELS.astype(np.float64), np.eye(3)[LABELS], "012"),
        (PIXELS / 255, ["b", "a", "c", "b"], "abc"),
    ],
)
def test_npz_as_people_save_it(images, labels, classes, tmp_path):
    np.savez(tmp_path / "d.npz", X_train=images, y_train=labels, X_test=images[:2], y_test=labels[:2])
    data = load_data(tmp_path / "d.npz")
    assert np.allclose(data.images * (1 if data.images.dtype == np.uint8 else 255), PIXELS[:2], atol=1e-4)
    own_numbers = [int(classes[place]) if classes.isdecimal() else place for place in LABELS[:2]]
    assert (data.labels.tolist(), data.classes) == (own_numbers, tuple(classes))


def test_npz_without_splits_is_split_once_and_for_all(tmp_path):
    np.savez(tmp_path / "d.npz", images=np.arange(20, dtype=np.uint8).reshape(20, 1, 1), labels=np.arange(20) % 2)
    train, test = (load_data(tmp_path / "d.npz", split).images.ravel().tolist() for split in ("train", "test"))
    assert len(test) == 4 and sorted(train + test) == list(range(20))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"pictures": PIXELS}, "but holds pictures"),
        ({"images": PIXELS - 100.0, "labels": LABELS}, "run from -100 to 155"),
        ({"images": PIXELS.reshape(4, -1), "labels": LABELS}, r"shape \[4, 12288\]"),
        ({"images": PIXELS, "labels": [0.5] * 4}, "whole numbers or text"),
        ({"images": PIXELS, "labels": np.array([{}] * 4)}, "cannot read labels"),
    ],
)
def test_bad_npz(arrays, message, tmp_path):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(InputError, match=message):
        load_data(tmp_path / "d.npz")


def test_labels_follow_the_models_class_names(tmp_path):
    data = load_data(folder_of(cifar_files(), tmp_path))

    def places(*classes):
        return ModelClasses(classes).places(torch.from_numpy(data.labels), data, None).tolist()

    assert places("bird", "automobile", "airplane") == [1, 2, 0, 1]
    with pytest.raises(InputError, match="has the class 'bird'"):
        places("airplane", "automobile")
