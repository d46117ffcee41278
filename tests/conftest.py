import os
import sys

import pytest
import torch
from hypothesis import settings

import routelens

if sys.platform == "linux":  # so that the kernels' tests run on any processor
    os.environ.setdefault("ROUTELENS_KERNELS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.delenv("ROUTELENS_DATA", raising=False)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A small CapsNet, briefly trained on the bundled sample."""
    path = tmp_path_factory.mktemp("trained") / "ckpt.pt"
    routelens.train(path, arch="capsnet-small", data="sample", epochs=1, device="cpu")
    return path
