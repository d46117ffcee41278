import os

import pytest
import torch

from routelens.kernels import switch
from routelens.routing.kernels import ops, trust

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this as it is imported


@pytest.fixture(autouse=True)
def kernels_at_any_size(monkeypatch, caplog):
    """Small votes reach the kernels too, and no test passes by quietly falling back to the loop."""
    monkeypatch.setattr(switch, "SMALLEST", {"cpu": 1, "cuda": 1})
    monkeypatch.setattr(switch, "enabled", True)
    # This fills every new tensor with NaN, which shows a cell that a kernel leaves unwritten.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    yield
    torch._C._set_deterministic_algorithms(False)
    assert all(trust._verdicts.values()), caplog.get_records("call")


@pytest.fixture(params=["llvm", "triton"])
def device(request, monkeypatch):
    """Each backend in turn. Without a GPU, Triton's interpreter takes CPU tensors."""
    if request.param == "llvm":
        return torch.device("cpu")
    gpu = pytest.importorskip("routelens.routing.kernels.gpu", reason="needs Triton")
    if torch.cuda.is_available():
        return torch.device("cuda", 0)
    monkeypatch.setattr(ops, "backend", lambda device: gpu)
    monkeypatch.setattr("routelens.routing.dispatch.trusted", lambda *_: True)  # the interpreter is slow enough once
    return torch.device("cpu")
