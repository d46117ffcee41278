"""Finding image files, and decoding one the way a photo viewer shows it."""

import os
from multiprocessing.pool import ThreadPool
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from routelens.data.binary import MAX_BYTES
from routelens.errors import InputError, first_line
from routelens.progress import track

# Pillow cannot decode HEIC. It is listed so that such photos are reported and not passed over in silence.
IMAGE_SUFFIXES = frozenset(
    {
        ".avif",
        ".bmp",
        ".gif",
        ".heic",
        ".jfif",
        ".jpeg",
        ".jpg",
        ".pgm",
        ".png",
        ".ppm",
        ".tif",
        ".tiff",
        ".webp",
    }
)
MAX_PIXELS = 80_000_000


class UnreadableImage(InputError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"cannot read the image {path}: {reason}")
        self.reason = reason


def find_images(root: Path) -> list[str]:
    """Sorted paths, relative to `root`, of the images under it. Follows links and leaves out hidden names."""
    if not root.is_dir():
        raise InputError(f"{root} is not a folder")

    def walk(folder: Path, prefix: str, ancestors: frozenset[Path]) -> list[str]:
        real = folder.resolve()
        if real in ancestors:  # a link back up the tree
            return []
        found = []
        for entry in list(os.scandir(folder)):
            if entry.name.startswith("."):
                continue
            if entry.is_dir():
                found += walk(folder / entry.name, f"{prefix}{entry.name}/", ancestors | {real})
            elif Path(entry.name).suffix.lower() in IMAGE_SUFFIXES:
                found.append(prefix + entry.name)
        return found

    return sorted(walk(root, "", frozenset()))


def read_image(path: Path) -> np.ndarray:
    """Upright 8-bit RGB pixels, [row, column, channel]."""
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has more than {MAX_PIXELS // 10**6} megapixels")
            ImageOps.exif_transpose(image, in_place=True)
            if image.mode[0] in "IF":
                return np.repeat(_deep_grey(np.asarray(image))[..., None], 3, axis=2)
            if image.has_transparency_data:  # what lies under transparent pixels is often all black, as is the drawing
                white = Image.new("RGBA", image.size, "white")
                return np.asarray(Image.alpha_composite(white, image.convert("RGBA")).convert("RGB"))
            return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    except UnidentifiedImageError:
        raise UnreadableImage(path, "it is empty, damaged or in an unknown format") from None
    except Exception as error:  # damaged pixels and tags raise whatever the bytes lead Pillow to
        raise UnreadableImage(path, getattr(error, "strerror", None) or first_line(error)) from None


def _deep_grey(values: np.ndarray) -> np.ndarray:
    """16-bit or floating-point grey as 8 bits. Pillow's `convert` would clip it instead of scaling."""
    is_float = values.dtype.kind == "f"
    if not 0 <= values.min() <= values.max() <= (1 if is_float else 2**16 - 1):
        raise ValueError(f"its values run from {values.min():g} to {values.max():g}; save it with 8 or 16 bits")
    return ((255 * values).round() if is_float else values >> 8).astype(np.uint8)


def resize(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Antialiased bilinear resampling, as torchvision's `Resize` does it to a photo."""
    if image.shape[:2] == (height, width):
        return image
    return np.asarray(Image.fromarray(image).resize((width, height), Image.Resampling.BILINEAR))


def decode_all(sources: list[Path | np.ndarray], shape: tuple[int, ...] | None, title: str) -> np.ndarray:
    """uint8 [image, channel, row, column], filled in place so that the images are in memory only once."""

    def pixels(source: Path | np.ndarray) -> np.ndarray:
        return read_image(source) if isinstance(source, Path) else source

    height, width = shape or pixels(sources[0]).shape[:2]
    if len(sources) * 3 * height * width > MAX_BYTES:
        raise InputError(
            f"{len(sources):,} images of {width}x{height} take over {MAX_BYTES // 2**30} GiB; give a smaller --size"
        )
    images = np.empty((len(sources), 3, height, width), dtype=np.uint8)

    def fill(index: int) -> None:
        image = pixels(sources[index])
        if shape is None and image.shape[:2] != (height, width):
            raise InputError(
                f"the images differ in size ({width}x{height} and {image.shape[1]}x{image.shape[0]}); "
                "give --size to resize them all"
            )
        images[index] = resize(image, height, width).transpose(2, 0, 1)

    with ThreadPool(min(8, os.cpu_count() or 1)) as pool:
        for _ in track(pool.imap(fill, range(len(sources)), chunksize=64), title, len(sources)):
            pass
    return images
