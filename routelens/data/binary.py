"""Reading the files of binary data sets, gzipped or not, without trusting the sizes that they claim."""

import gzip
import math
import tarfile
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from routelens.errors import InputError, first_line

MAX_BYTES = 32 * 2**30  # of one decoded array
CHUNK = 2**22
PACKINGS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)  # all that NumPy and torch write


@contextmanager
def undamaged(path: Path) -> Iterator[None]:
    """Report what decompressors raise on a broken file as bad input."""
    try:
        yield
    except (EOFError, zlib.error, gzip.BadGzipFile, tarfile.TarError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is cut short or damaged ({first_line(error)}); get it again") from error


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    with path.open("rb") as file, undamaged(path):
        # By content, because browsers unpack a download and keep the .gz in its name.
        yield gzip.open(file) if file.peek(2)[:2] == b"\x1f\x8b" else file  # noqa: SIM115


def check_size(size: int, name: object) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{name} claims {size / 2**30:,.0f} GiB of data; the limit is {MAX_BYTES // 2**30} GiB")


@contextmanager
def opened_zip(path: Path, whole: bool = True) -> Iterator[zipfile.ZipFile]:
    """Open a zip file, unless it would unpack to more than the limit.

    The limit is on the sum of the members' sizes, or on each one if the file is not read `whole`. The index can be
    trusted for this, since zipfile reads no member past the size that it claims.
    """
    try:
        with undamaged(path), zipfile.ZipFile(path) as archive:
            sizes = [0, *(member.file_size for member in archive.infolist())]
            check_size(sum(sizes) if whole else max(sizes), path)
            for member in archive.infolist():
                if member.flag_bits & 1 or member.header_offset < 0 or member.compress_type not in PACKINGS:
                    raise NotImplementedError(f"{member.filename!r} is encrypted, misplaced or not deflated")
            yield archive
    except (NotImplementedError, UnicodeDecodeError) as error:  # a changed byte can be in a version or a name
        raise InputError(f"{path} is damaged, or packed in an unknown way ({error})") from error


def read_npy(archive: zipfile.ZipFile, member: str) -> np.ndarray:
    """Read an array from a zip file. Its header is checked first, since NumPy would allocate whatever that claims."""
    with archive.open(member) as file:
        try:
            version = np.lib.format.read_magic(file)
            read_header = (
                np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
            )
            shape, _, dtype = read_header(file)
            if math.prod(shape) * dtype.itemsize > archive.getinfo(member).file_size and not dtype.hasobject:
                raise ValueError(f"it is too short for the shape {list(shape)}")
            file.seek(0)
            return np.lib.format.read_array(file, allow_pickle=False)
        except (ValueError, SyntaxError, TypeError, tokenize.TokenError) as error:
            advice = "it must hold numbers, or text made with .astype(str)"
            raise InputError(f"cannot read {member} of {archive.filename} ({first_line(error)}); {advice}") from error


def read_array(file: Any, dtype: str, shape: Sequence[int], name: object) -> np.ndarray:
    """The next values of `file`. Memory grows with what is really there, not with `shape`."""
    if min(shape) <= 0:
        raise InputError(f"{name} holds no data: its header gives the sizes {list(shape)}")
    size = math.prod(shape) * np.dtype(dtype).itemsize
    check_size(size, name)
    data = bytearray()
    while len(data) < size:
        if not (chunk := file.read(min(CHUNK, size - len(data)))):
            raise InputError(f"{name} is cut short: {len(data):,} bytes where {size:,} should be; get it again")
        data += chunk
    return np.frombuffer(data, dtype).reshape(shape)


def read_rest(file: Any, dtype: str, shape: Sequence[int], name: object) -> np.ndarray:
    """Like `read_array`, for the values that end the file. Reaching the end makes gzip check its CRC."""
    array = read_array(file, dtype, shape, name)
    if file.read(1):
        raise InputError(f"{name} holds more data than its header says; get it again")
    return array


def check_paired(images: np.ndarray, labels: np.ndarray, name: object) -> None:
    if len(images) != len(labels):
        raise InputError(f"{name} has {len(images):,} images but {len(labels):,} labels")


def checked_labels(labels: np.ndarray, classes: Sequence[str], name: object) -> np.ndarray:
    if labels.min() < 0 or labels.max() >= len(classes):
        raise InputError(f"{name} is damaged or of another kind: it has labels outside 0..{len(classes) - 1}")
    return labels.astype(np.int64)
