"""Each run is named by a digest of all that decides its weights. So studies share runs, and never reuse a stale one."""

import hashlib
import inspect
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import routelens
from routelens.data.sources import FoundData
from routelens.routing.router import BASELINES, find_router, is_built_in
from routelens.settings import Settings
from routelens.studies.study import Cell
from routelens.training.setup import completed, routing_of
from routelens.user_code import names_code, short_name, source_digest, source_file

PACKAGE = Path(routelens.__file__).parent
TRAINING_CODE = ("data", "kernels", "models", "routing", "training")
MEASURING_CODE = ("analyses", "capture", "parts", "studies")


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def content_digest(path: Path, ancestors: frozenset[Path] = frozenset()) -> str:
    """A digest of a file, or of the names and contents of a folder's files. It does not depend on the location."""
    if path.is_file():
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    if not path.is_dir() or (real := path.resolve()) in ancestors:  # a broken link, or one back up the tree
        return ""
    children = (child for child in path.iterdir() if not child.name.startswith("."))
    return digest({child.name: content_digest(child, ancestors | {real}) for child in children})


def source_digests(parts: Iterable[str]) -> list[str]:
    """Digests of our code in those parts of the package. Routers are left out, and counted by `router_digests`."""
    files = sorted(file for part in parts for file in (PACKAGE / part).rglob("*.py") if file.parent.name != "routers")
    return [_file_digest(file) for file in files]


def router_digests(router: type) -> list[str]:
    ours = (each for each in router.__mro__ if each.__module__.startswith("routelens."))
    return [_file_digest(Path(inspect.getfile(each))) for each in ours]


@cache
def _file_digest(path: Path) -> str:
    return digest(path.read_text(encoding="utf-8"))  # as text, so that line endings do not count


@dataclass(frozen=True)
class Measurement:
    test: dict[str, Any]
    metrics: list[str]
    polarization: bool  # whether to keep histograms for a figure
    swapped: Path | None  # the swapped set of the run's held-out faces
    code: list[str]  # digests of the code that takes the measurement

    @property
    def key(self) -> str:
        return digest([self.test, sorted(self.metrics), self.polarization, *self.code])


@dataclass(frozen=True)
class Run:
    folder: Path
    settings: Settings
    data: FoundData
    pretraining: "Run | None" = None
    label: str = ""  # the first row that asked for it
    history_tests: list[dict[str, Any]] = field(
        default_factory=list
    )  # the tests whose accuracy is recorded in training
    measurements: dict[str, Measurement] = field(default_factory=dict)

    @property
    def checkpoint(self) -> Path:
        return self.folder / "ckpt.pt"

    @property
    def failure(self) -> Path:
        """Holds the message of the last attempt, if it failed."""
        return self.folder / "failure.txt"

    def result_path(self, measurement: Measurement) -> Path:
        return self.folder / f"{measurement.key}.json"

    def result(self, measurement: Measurement) -> dict[str, Any]:
        """Empty if it is missing or damaged, so that it is measured again."""
        try:
            return json.loads(self.result_path(measurement).read_bytes())
        except (FileNotFoundError, ValueError):
            return {}

    @property
    def finished(self) -> bool:
        return all(map(self.result, self.measurements.values()))


class Runs:
    """The distinct runs of some cells, under one folder."""

    def __init__(self, folder: Path, plugins: tuple[Path, ...] = ()) -> None:
        self.folder, self.plugins = folder.absolute(), plugins
        self.plugin_code = [source_digest(plugins)]
        self.by_key: dict[str, Run] = {}
        self.content_digest = cache(content_digest)
        self.training_code, self.measuring_code = source_digests(TRAINING_CODE), source_digests(MEASURING_CODE)

    def router_code(self, name: str) -> list[str]:
        plugins = [] if is_built_in(name) else self.plugin_code
        return plugins if name in BASELINES else plugins + router_digests(find_router(name))

    def data_digest(self, data: FoundData) -> str:
        if data.format == "generated":
            return data.title + (self.content_digest(data.path) if data.path.is_absolute() else "")
        return str(data.path) if data.format == "missing" else self.content_digest(data.path)

    def add(self, cell: Cell, data: FoundData, other_data: FoundData | None, measurement: Measurement) -> Run:
        """Return the run that `cell` needs, and add the `measurement` to it. `other_data` is what it pretrains on."""
        # Testing on all images at every epoch would cost a short run more than its training.
        settings = {"record_limit": cell.test.get("limit")} | cell.settings
        reads_history = "best_accuracy" in measurement.metrics or cell.settings.get("record_agreement", False)
        pretraining = None
        if cell.pretrain is not None:
            pretraining = self._run(settings | cell.pretrain, other_data or data, None, False, [])
        # A test that only limits the number of examples can use the history's own accuracy.
        tests = [each for each in cell.all_tests if each.keys() - {"limit"} and "best_accuracy" in measurement.metrics]
        run = self._run(settings, data, pretraining, reads_history, tests)
        run = replace(run, label=cell.label, history_tests=tests)
        run = self.by_key.setdefault(run.folder.name, run)
        run.measurements[measurement.key] = measurement
        return run

    def _run(
        self,
        asked: dict[str, Any],
        data: FoundData,
        pretraining: Run | None,
        reads_history: bool,
        tests: list[dict[str, Any]],
    ) -> Run:
        settings = completed(asked, data)
        routing = routing_of(settings)
        # One name for what can be said in two ways, such as the router "uniform" and uniform links.
        settings = replace(settings, router=routing.router, links=routing.links)
        code = self.training_code + self.router_code(routing.router)
        known_by = asdict(settings) | {"data": self.data_digest(data)}
        if names_code(settings.arch):
            known_by["arch"] = [short_name(settings.arch), source_digest([source_file(settings.arch)])]
        if not reads_history:
            del known_by["record_limit"]  # it changes no weight
        key = digest([known_by, pretraining and pretraining.folder.name, routelens.__version__, code, tests])
        name = data.title if data.format == "generated" else str(data.path)
        return Run(self.folder / key, replace(settings, data=name), data, pretraining)
