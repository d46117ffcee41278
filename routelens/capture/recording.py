"""Traces on disk: a NumPy .npz file of plain arrays, with a JSON index. Opening one never runs code."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from routelens.capture.trace import LayerTrace, Trace
from routelens.data.binary import opened_zip, read_npy
from routelens.errors import InputError, first_line
from routelens.files import replacing

FORMAT, FORMAT_VERSION, INDEX = "routelens trace", 1, "index.json"


@dataclass
class Stored:
    """One batch at one iteration count."""

    iterations: int | None
    labels: Tensor | None
    scores: Tensor | None
    trace: Trace


def write_recording(path: Path, batches: Iterable[Stored], about: dict[str, Any]) -> None:
    """Each batch is written as it comes, so memory does not grow with the images."""
    index = []
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for number, each in enumerate(batches):
            arrays = {"labels": each.labels, "scores": each.scores}
            for place, layer in enumerate(each.trace.values()):
                arrays[f"{place}/couplings"] = layer.couplings
                arrays[f"{place}/activations"], arrays[f"{place}/vote_sums"] = layer.activations, layer.vote_sums
            for name, tensor in arrays.items():
                if tensor is not None:
                    plain = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
                    with archive.open(f"{number}/{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, plain.numpy(force=True), allow_pickle=False)
            index.append({"iterations": each.iterations, "layers": list(each.trace)})
        archive.writestr(
            INDEX, json.dumps({"format": FORMAT, "format_version": FORMAT_VERSION, **about, "passes": index})
        )


class Recording(nn.Module):
    """A saved trace. The analyses that only read links take it in place of a model."""

    def __init__(self, path: str | Path) -> None:
        super().__init__()
        self.path = Path(path)
        if not self.path.is_file():
            raise InputError(f"no trace at {path}")
        with self._opened() as archive:
            self.index = json.loads(archive.read(INDEX)) if INDEX in archive.namelist() else {}
            if self.index.get("format") != FORMAT:
                raise InputError(f"{path} is not a routelens trace")
            if (version := self.index.get("format_version")) != FORMAT_VERSION:
                raise InputError(
                    f"{path} has trace format {version}, and this routelens reads {FORMAT_VERSION}; upgrade routelens"
                )
            self.counts = sorted({int(each["iterations"]) for each in self.index["passes"] if each["iterations"]})

    def __iter__(self) -> Iterator[Stored]:
        return self.stored(None)

    def stored(self, counts: list[int] | None) -> Iterator[Stored]:
        if missing := sorted(set(counts or ()) - set(self.counts)):
            held = ", ".join(map(str, self.counts)) or "only the model's own"
            raise InputError(f"{self.path} was not captured at {missing[0]} iterations; its counts are {held}")
        with self._opened() as archive:
            names = set(archive.namelist())

            def array(*parts: object) -> Any:
                name = "/".join(map(str, parts)) + ".npy"
                return torch.from_numpy(read_npy(archive, name)) if name in names else None

            for number, each in enumerate(self.index["passes"]):
                if counts is None or each["iterations"] in counts:
                    trace = {
                        str(name): LayerTrace(
                            _steps(array(number, place, "couplings")),
                            array(number, place, "activations"),
                            array(number, place, "vote_sums"),
                        )
                        for place, name in enumerate(each["layers"])
                    }
                    yield Stored(each["iterations"], array(number, "labels"), array(number, "scores"), trace)

    def cannot_run(self) -> InputError:
        return InputError(f"{self.path} is a saved trace, and this analysis must run the model; give the model itself")

    def forward(self, *inputs: Any) -> None:
        raise self.cannot_run()

    @contextmanager
    def _opened(self) -> Iterator[zipfile.ZipFile]:
        try:
            with opened_zip(self.path, whole=False) as archive:
                yield archive
        except InputError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"{self.path} is damaged, or not a routelens trace ({first_line(error)})") from error


def _steps(couplings: Tensor | None) -> list[Tensor]:
    if couplings is None or couplings.ndim < 4 or not couplings.numel() or not couplings.is_floating_point():
        raise ValueError("a layer has no couplings of shape [iteration, batch, ..., inputs, outputs]")
    return list(couplings)


def save_trace(trace: Trace, path: str | Path, labels: Tensor | None = None, scores: Tensor | None = None) -> None:
    """Write what `capture` recorded. `agreement` needs the labels, and `evaluate` the scores too."""
    if not trace:
        raise InputError("the trace is empty: run the model inside the capture block before saving it")
    write_recording(Path(path), [Stored(None, labels, scores, trace)], {})


def load_trace(path: str | Path) -> Recording:
    """Open a saved trace. Its arrays are read a batch at a time, as it is iterated."""
    return Recording(path)
