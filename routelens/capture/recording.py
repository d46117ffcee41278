"""Traces on disk: a NumPy .npz file of plain arrays, with a JSON index. Opening one never runs code."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from routelens.capture.trace import TENSOR_FIELDS, LayerTrace, Trace
from routelens.data.batch import MASK, PARENTS
from routelens.data.binary import opened_zip, read_npy
from routelens.errors import InputError, NotApplicable, first_line
from routelens.files import replacing

FORMAT, FORMAT_VERSION, INDEX = "routelens trace", 1, "index.json"


@dataclass(repr=False)
class StoredBatch:
    """One batch at one iteration count."""

    iterations: int | None
    labels: Tensor | None
    scores: Tensor | None
    trace: Trace
    fields: dict[str, Any] = field(default_factory=dict)  # of a dict batch


def write_recording(path: Path, batches: Iterable[StoredBatch], about: dict[str, Any]) -> None:
    """Each batch is written as it comes, so memory does not grow with the images. `about` is read last."""
    index = []
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for number, each in enumerate(batches):
            arrays: dict[str, Any] = {"labels": each.labels, "scores": each.scores}
            entry: dict[str, Any] = {"iterations": each.iterations, "layers": list(each.trace)}
            for place, (name, layer) in enumerate(each.trace.items()):
                arrays |= {f"{place}/{key}": x for key, x in {"couplings": layer.couplings, **layer.tensors}.items()}
                if (layer.kind, layer.token_axis) != (LayerTrace.kind, None):
                    entry.setdefault("about_layers", {})[name] = {"kind": layer.kind, "token_axis": layer.token_axis}
            for place, (key, values) in enumerate(_small_fields(each.fields)):
                arrays[f"keys/{place}"] = values
                entry.setdefault("keys", []).append(key)
            for name, values in arrays.items():
                if isinstance(values, Tensor):
                    values = (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
                if values is not None:
                    with archive.open(f"{number}/{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, values, allow_pickle=False)
            index.append(entry)
        with archive.open(INDEX, "w") as member:  # unlike writestr, this adds no date
            member.write(
                json.dumps({"format": FORMAT, "format_version": FORMAT_VERSION, **about, "passes": index}).encode()
            )


def _small_fields(fields: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The fields with one value for each example or token, which `by=` may name later."""
    for key, values in fields.items():
        if isinstance(values, list | tuple) and all(isinstance(each, str | int | float) for each in values):
            yield key, np.array(values)
        elif isinstance(values, Tensor) and (
            key in (MASK, PARENTS) or values.ndim <= (1 if values.is_floating_point() else 2)
        ):
            yield key, values


def cannot_run(source: object) -> NotApplicable:
    return NotApplicable(f"{source} is a saved trace, and this analysis must run the model; give the model itself")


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

    def __repr__(self) -> str:
        return f"<Recording {self.path}>"

    def __iter__(self) -> Iterator[StoredBatch]:
        return self.at(None)

    def at(self, counts: list[int | None] | None) -> Iterator[StoredBatch]:
        """The batches of those iteration counts, or of all."""
        with self._opened() as archive:
            names = set(archive.namelist())

            def array(*parts: object) -> Any:
                name = "/".join(map(str, parts)) + ".npy"
                values = read_npy(archive, name) if name in names else None
                return (
                    None
                    if values is None
                    else values.tolist()
                    if values.dtype.kind == "U"
                    else torch.from_numpy(values)
                )

            for number, each in enumerate(self.index["passes"]):
                if counts is None or each["iterations"] in counts:
                    trace = {
                        str(name): LayerTrace(
                            _steps(array(number, place, "couplings")),
                            **{key: array(number, place, key) for key in TENSOR_FIELDS},
                            **each.get("about_layers", {}).get(name, {}),
                        )
                        for place, name in enumerate(each["layers"])
                    }
                    fields = {key: array(number, "keys", place) for place, key in enumerate(each.get("keys", ()))}
                    labels, scores = array(number, "labels"), array(number, "scores")
                    yield StoredBatch(each["iterations"], labels, scores, trace, fields)

    def forward(self, *inputs: Any) -> None:
        raise cannot_run(self.path)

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
    """Save a trace that `capture` recorded, as a NumPy `.npz` file.

    - `trace`: what `capture` yielded.
    - `path`: the file to write.
    - `labels`: the batch's true classes, which `agreement` and `evaluate` need.
    - `scores`: the model's class scores, which `evaluate` needs.
    """
    if not trace:
        raise InputError("the trace is empty: run the model inside the capture block before saving it")
    write_recording(Path(path), [StoredBatch(None, labels, scores, trace)], {})


def load_trace(path: str | Path) -> Recording:
    """Open the trace that `record`, `save_trace` or `routelens capture` saved at `path`.

    Returns an object that the analyses take in place of a model. Iterating over it reads one batch at a time, each with
    its `trace`, `labels`, `scores` and `iterations`.
    """
    return Recording(path)
