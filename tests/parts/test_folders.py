"""Image folders as data sets."""

import numpy as np
import pytest
from PIL import Image

from routelens.data import images as image_files
from routelens.data.folders import list_folder, read_folder
from routelens.errors import InputError


def write(root, names, colour=(0, 0, 0), size=(8, 8)):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", size, colour).save(root / name, "PNG")


def morph(people, folder="morph/Album2"):
    return [f"{folder}/{person:06}_{n}M3{n}.{'JPG' if n else 'jpg'}" for person in people for n in range(3)]


@pytest.mark.parametrize(
    ("pattern", "train", "test"),
    [
        ("{split}/{name}/{n}.png", "train", "test"),
        ("{split}/{name}/{n}.png", "Train", "val"),
        ("{name}/{split}/{n}.png", "training", "testing"),
        ("{name}/raw_image/{split}/{n}_x.png", "training", "testing"),
    ],
)
def test_given_splits(tmp_path, pattern, train, test):
    for split, count, green in ((train, 3, 1), (test, 2, 2)):
        for name, red in (("faces", 200), ("animals", 100)):
            write(tmp_path, [pattern.format(split=split, name=name, n=n) for n in range(count)], (red, green, 7))
    for split, count, green in (("train", 3, 1), ("test", 2, 2)):
        data = read_folder(tmp_path, split, 4)
        assert data.classes == ("animals", "faces")
        assert (data.images.shape, data.images.dtype) == ((2 * count, 3, 4, 4), np.uint8)
        assert data.images[:, :, 0, 0].tolist() == [[100 + 100 * label, green, 7] for label in data.labels]
        assert data.labels.sum() == count


def test_morph_is_split_by_person_through_a_linked_class_folder(tmp_path):
    write(tmp_path, morph(range(200), "elsewhere/Album2"))
    write(tmp_path, [f"data/animals/{n}.png" for n in range(5)])
    (tmp_path / "data/morph").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/loop").symlink_to(tmp_path / "elsewhere")
    files = list_folder(tmp_path / "data").files
    train, test = ({name.split("_")[0] for name in files[split] if "morph" in name} for split in ("train", "test"))
    assert not train & test
    assert len(train | test) == 200
    assert 10 <= len(test) <= 32
    assert len(files["train"]) + len(files["test"]) == 605
    data = read_folder(tmp_path / "data", "test", None)
    assert set(data.labels) == {0, 1}
    assert len(set(data.identities[data.labels == 1])) == len(test)


def test_a_person_in_two_classes_is_on_one_side(tmp_path):
    write(tmp_path, morph(range(4), "young") + morph(range(1, 30), "old"))
    files = list_folder(tmp_path).files
    train, test = ({name.split("/")[1][:6] for name in files[split]} for split in ("train", "test"))
    assert not train & test


def test_new_files_do_not_move_old_ones(tmp_path):
    write(tmp_path, [f"{name}/{n}.png" for name in "ab" for n in range(60)])
    before = list_folder(tmp_path).files
    write(tmp_path, [f"a/new{n}.png" for n in range(30)])
    after = list_folder(tmp_path).files
    assert all(set(before[split]) <= set(after[split]) for split in before)


def test_animal10n_alone_has_its_ten_classes(tmp_path):
    for label in range(10):
        write(tmp_path, [f"training/{label}_img_1.jpg", f"testing/{label}_img_2.jpg"], (label, 0, 0))
    data = read_folder(tmp_path, "test", None)
    assert (data.classes[0], data.classes[9]) == ("cat", "guinea pig")
    assert data.images[:, 0, 0, 0].tolist() == data.labels.tolist() == list(range(10))


def test_binary_animal10n_as_a_class(tmp_path):
    write(tmp_path, morph(range(5)))
    (tmp_path / "animal10n").mkdir()
    record = (1).to_bytes(4) + (7).to_bytes(4) + b"".join(bytes([value]) * 64 * 64 for value in (10, 20, 30))
    (tmp_path / "animal10n/data_batch_1.bin").write_bytes(3 * record)
    (tmp_path / "animal10n/test_batch.bin").write_bytes(record)
    data = read_folder(tmp_path, "train", 16)
    assert data.classes == ("animal10n", "morph")
    assert data.images[data.labels == 0, :, 5, 5].tolist() == 3 * [[10, 20, 30]]


def test_mixed_sizes_need_a_size(tmp_path):
    write(tmp_path, ["a/train/1.png", "a/test/1.png"], size=(6, 9))
    write(tmp_path, ["b/train/1.png", "b/test/1.png"], size=(6, 9))
    assert read_folder(tmp_path, "train", None).images.shape == (2, 3, 9, 6)
    write(tmp_path, ["b/train/2.png"])
    with pytest.raises(InputError, match="--size"):
        read_folder(tmp_path, "train", None)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "no images"),
        (["a/1.png", "a/2.png"], "only 'a'"),
        (["a/1.png", "b/1.png", "loose.png"], "loose.png belongs to no class"),
        (["a/1.png", "b/1.png", "b/2.png"], "class 'a' .* too few images"),
    ],
)
def test_unusable_folders(tmp_path, names, message):
    write(tmp_path, names)
    with pytest.raises(InputError, match=message):
        read_folder(tmp_path, "train", 8)


def test_a_damaged_file_is_named_and_clutter_is_ignored(tmp_path):
    write(tmp_path, [f"{split}/{name}/1.png" for split in ("train", "test") for name in "ab"])
    for name in ("train/a/._1.png", "train/.DS_Store", "train/a/notes.txt", "test/b/broken.jpg"):
        (tmp_path / name).write_text("not an image")
    assert len(read_folder(tmp_path, "train", 8)) == 2
    with pytest.raises(InputError, match=r"broken\.jpg"):
        read_folder(tmp_path, "test", 8)


@pytest.mark.parametrize("name", ["deep.png", "deep.tif", "deep.pgm"])
def test_sixteen_bits_are_scaled(tmp_path, name):
    Image.fromarray(np.array([[0, 100 * 257, 65535]], np.uint16)).save(tmp_path / name)
    assert image_files.read_image(tmp_path / name).tolist() == [[[0] * 3, [100] * 3, [255] * 3]]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9_000, 12_000, 20_000])
def test_a_huge_image_is_refused_by_its_header(tmp_path, side):
    (tmp_path / "huge.pgm").write_text(f"P5 {side} {side} 255\n")
    with pytest.raises(InputError, match="pixels"):
        image_files.read_image(tmp_path / "huge.pgm")
