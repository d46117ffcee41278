import tarfile
from functools import cache

import pytest
from helpers import shared


@pytest.fixture(scope="session")
def finder():
    """Loading the landmark model takes a second, so all runs in this process share one."""
    from routelens.parts import landmark_model, photo

    if not landmark_model.DEBIAN_COPY.is_file():
        pytest.skip("needs Debian's libdlib-data")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(photo, "FaceFinder", cache(photo.FaceFinder))
        yield photo.FaceFinder(landmark_model.DEBIAN_COPY)


@pytest.fixture(scope="session")
def portraits(tmp_path_factory, finder):
    """The 320 generated test faces."""
    folder = tmp_path_factory.mktemp("faces")
    with tarfile.open(shared("data/faces/faces.tar")) as archive:
        archive.extractall(folder, [member for member in archive if member.name.startswith("test/")], filter="data")
    return folder / "test"
