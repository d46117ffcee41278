import json
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from foreign import styles
from foreign.styles import N

import routelens

VERSION_1 = Path(__file__).parents[1] / "formats/version1/trace.npz"


@pytest.mark.parametrize("analysis", ["polarization", "entropy", "agreement", "evaluate", "measures"])
def test_a_saved_trace_gives_the_models_own_tables(tmp_path, analysis):
    model, batches = styles.Plain(), [(torch.randn(size, N, N), torch.randint(N, (size,))) for size in (7, 3)]
    saved = routelens.record(model, batches, tmp_path / "trace.npz", iters="1..3")
    run = getattr(routelens, analysis)
    pd.testing.assert_frame_equal(run(saved, None), run(model, batches, "1..3"))
    pd.testing.assert_frame_equal(run(saved, None, 2), run(model, batches, 2))


def test_numpy_alone_reads_a_trace_and_any_layer_name_survives(tmp_path):
    with routelens.capture(model := styles.Plain()) as trace:
        model(torch.randn(2, N, N))
    routelens.save_trace({"../<b>": trace["layer"]}, path := tmp_path / "trace.npz")
    with np.load(path, allow_pickle=False) as arrays:
        assert json.loads(arrays["index.json"])["passes"] == [{"iterations": None, "layers": ["../<b>"]}]
        assert np.array_equal(arrays["0/0/couplings"], styles.truth(model)["layer"])
    assert routelens.entropy(routelens.load_trace(path), None).layer.tolist() == ["../<b>"]


def rewritten(path, name, write):
    with zipfile.ZipFile(VERSION_1) as old, zipfile.ZipFile(path, "w") as new:
        for member in old.namelist():
            with new.open(member, "w") as file:
                write(file) if member == name else file.write(old.read(member))


LATER = b'{"format": "routelens trace", "format_version": 2}'


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: None, "no trace at"),
        (lambda path: path.write_bytes(VERSION_1.read_bytes()[:-40]), "damaged"),
        (lambda path: np.savez(path, x=[1]), "not a routelens trace"),
        (lambda path: rewritten(path, "index.json", lambda file: file.write(LATER)), "upgrade routelens"),
        (lambda path: rewritten(path, "index.json", lambda file: file.write(b"[]")), "damaged"),
        (lambda path: rewritten(path, "0/0/couplings.npy", lambda file: np.save(file, [print])), "allow_pickle"),
        (lambda path: rewritten(path, "0/0/couplings.npy", lambda file: np.save(file, [0.5])), "no couplings"),
    ],
)
def test_bad_files(tmp_path, damage, message):
    damage(path := tmp_path / "trace.npz")
    with pytest.raises(routelens.InputError, match=message):
        routelens.entropy(routelens.load_trace(path), None)


def test_a_trace_cannot_be_run_again():
    saved = routelens.load_trace(VERSION_1)
    with pytest.raises(routelens.InputError, match="not captured at 5 iterations"):
        routelens.entropy(saved, None, iters=5)
    with pytest.raises(routelens.InputError, match="must run the model"):
        routelens.check(saved, torch.ones(1, 1))
