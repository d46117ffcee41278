"""Finding the landmark model, with a local server in place of dlib.net."""

import bz2
import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from routelens.errors import InputError
from routelens.parts import landmark_model
from routelens.parts.landmark_model import NAME, find_landmark_model

ARCHIVE = bz2.compress(b"a model")


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The path of the archive on the server."""
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(landmark_model, "URL", f"http://127.0.0.1:{server.server_port}/model.bz2")
    monkeypatch.setattr(landmark_model, "ARCHIVE_HASH", f"sha256:{hashlib.sha256(ARCHIVE).hexdigest()}")
    monkeypatch.setattr(landmark_model, "DEBIAN_COPY", tmp_path / "debian.dat")
    monkeypatch.setattr(landmark_model, "cache_folder", lambda: tmp_path / "cache")
    yield tmp_path / "model.bz2"
    server.shutdown()
    server.server_close()


def test_it_is_downloaded_once(served):
    served.write_bytes(ARCHIVE)
    assert find_landmark_model().read_bytes() == b"a model"
    served.unlink()
    assert find_landmark_model().read_bytes() == b"a model"


def test_an_altered_download_is_refused(served, tmp_path):
    served.write_bytes(bz2.compress(b"something else"))
    with pytest.raises(InputError, match="does not match"):
        find_landmark_model()
    assert not list((tmp_path / "cache").iterdir())


def test_following_the_advice_after_a_failed_download_works(served, tmp_path):
    by_hand = tmp_path / "cache" / f"{NAME}.bz2"
    with pytest.raises(InputError) as refusal:
        find_landmark_model()
    assert all(hint in str(refusal.value) for hint in (landmark_model.URL, str(by_hand), "--landmarks"))
    by_hand.write_bytes(ARCHIVE)
    assert find_landmark_model().read_bytes() == b"a model"


def test_a_given_file_comes_before_debians(served, tmp_path):
    (tmp_path / "debian.dat").touch()
    assert find_landmark_model() == tmp_path / "debian.dat"
    assert find_landmark_model(tmp_path / "mine.dat") == tmp_path / "mine.dat"
