"""Where dlib's 68-landmark model comes from. Its terms rule out bundling it."""

import bz2
from pathlib import Path

from routelens.data.download import cache_folder, fetch
from routelens.errors import InputError
from routelens.files import replacing

NAME = "shape_predictor_68_face_landmarks.dat"
DEBIAN_COPY = Path("/usr/share/dlib") / NAME
URL = f"https://dlib.net/files/{NAME}.bz2"
ARCHIVE_HASH = "sha256:7d6637b8f34ddb0c1363e09a4628acb34314019ec3566fd66b80c04dda6980f5"


def find_landmark_model(given: Path | None = None) -> Path:
    """The file given, else Debian's, else a copy that is downloaded once and checked."""
    return given or (DEBIAN_COPY if DEBIAN_COPY.is_file() else _downloaded())


def _downloaded() -> Path:
    cached = cache_folder() / NAME
    if not cached.is_file():
        try:
            archive = fetch(URL, ARCHIVE_HASH, cached.with_name(f"{NAME}.bz2"))
        except InputError as error:
            raise InputError(f"{error} (or install Debian's libdlib-data, or give --landmarks FILE)") from None
        with replacing(cached, durable=True) as file:
            file.write(bz2.decompress(archive.read_bytes()))
    return cached
