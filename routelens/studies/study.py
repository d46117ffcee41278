"""A study's TOML file, and the cells of its table."""

from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

from routelens.errors import InputError, unknown
from routelens.presets import read_toml, requested
from routelens.settings import FIELDS, NOT_SETTINGS, checked, with_iters
from routelens.studies.metrics import find_metric

SCALES = ("smoke", "quick", "paper")
MAX_CELLS = 10_000
TEST_KEYS = {"router": str, "links": str, "iters": int, "rotate": int | float, "shift": int, "limit": int, "data": str}
STUDY_KEYS = {
    **dict.fromkeys(["title", "data", "get_data", "baseline", "published"], str),
    **dict.fromkeys(["metrics", "figures"], list),
    **dict.fromkeys(["settings", "models", "variants", "tests"], dict),
    "images": int,
}
FIGURES = ("polarization", "agreement", "training", "face")
# Enough to show that every run and measurement works. The sample stands in, so it has its own mean and std.
SMOKE: dict[str, Any] = {"steps": 2, "batch_size": 4, "limit": 32, "record_every": 2, "seeds": 1, "test": {"limit": 8}}
SMOKE |= {"mean": [], "std": []}


@dataclass(frozen=True)
class Cell:
    """One seed of one row of a study's table."""

    model: str
    variant: str
    test_name: str
    settings: dict[str, Any]  # the training settings, with the seed
    test: dict[str, Any]  # what is changed for the measurement
    pretrain: dict[str, Any] | None  # changes to `settings` for a run whose weights start this one
    all_tests: list[dict[str, Any]]  # every test that the same run is measured under

    @property
    def label(self) -> str:
        return f"{self.model} {self.variant}".strip()


@dataclass(frozen=True)
class Study:
    name: str
    title: str
    data: str
    models: dict[str, Any]
    variants: dict[str, Any] = field(default_factory=lambda: {"": {}})
    tests: dict[str, Any] = field(default_factory=lambda: {"": {}})
    settings: dict[str, Any] = field(default_factory=dict)
    metrics: list[str] = field(default_factory=lambda: ["accuracy"])
    figures: list[str] = field(default_factory=list)
    baseline: str = ""  # the model, variant or test that the others are compared with
    published: str = ""  # the bundled study whose published numbers stand beside these
    images: int = 0  # training images in the published experiment
    get_data: str = ""  # how to get data that cannot be downloaded

    def cells(self, scale: str) -> list[Cell]:
        cells: list[Cell] = []
        for (model, of_model), (variant, of_variant) in product(self.models.items(), self.variants.items()):
            if variant not in (of_model | _table(of_model, scale)).get("variants", self.variants):
                continue
            settings, extra = _merged([self.settings, of_model, of_variant], scale)
            if len(cells) + extra["seeds"] * len(self.tests) > MAX_CELLS:
                raise InputError(f"the study {self.name} has over {MAX_CELLS:,} cells, which is the limit")
            tests = {name: _checked_test(extra["test"] | with_iters(test)) for name, test in self.tests.items()}
            for seed, (name, test) in product(range(extra["seeds"]), tests.items()):
                seeded = settings | {"seed": settings.get("seed", 0) + seed}
                cells.append(Cell(model, variant, name, seeded, test, extra["pretrain"], list(tests.values())))
        return cells


def _merged(layers: list[dict[str, Any]], scale: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Merge the `layers` into training settings and the study's own keys. Scale settings override presets."""
    tables = {"smoke": ["quick", "smoke"], "quick": ["quick"], "paper": ["paper"]}[scale]
    layers = [with_iters(layer) for layer in layers]
    layers = [
        *layers,
        *(_unless_stated(_table(layer, table), layers[n + 1 :]) for table in tables for n, layer in enumerate(layers)),
        SMOKE if scale == "smoke" else {},
    ]
    extra: dict[str, Any] = {"seeds": 3, "test": {}, "pretrain": None}
    of_study = (*SCALES, *extra, "variants", "preset")
    settings: dict[str, Any] = {}
    for layer in layers:
        own = {key: value for key, value in layer.items() if key not in of_study}
        _check_keys(own, of_study)
        settings = requested(layer.get("preset", []), None, own, beneath=settings)
        extra["test"] = extra["test"] | _table(layer, "test")
        extra["seeds"] = layer.get("seeds", extra["seeds"])
        if "pretrain" in layer:
            extra["pretrain"] = requested([], None, _table(layer, "pretrain"))
    if not isinstance(extra["seeds"], int) or extra["seeds"] < 1:
        raise InputError(f"seeds is how many to run, at least 1, not {extra['seeds']!r}")
    return settings, extra


def _check_keys(own: dict[str, Any], of_study: tuple[str, ...]) -> None:
    """`own` are the keys of a layer that must be training settings."""
    if own.keys() & {"data", "init_from"}:
        raise InputError("a study has one data set, named at its top; to start from other weights, use pretrain")
    for key, value in own.items():
        if key in STUDY_KEYS:
            raise InputError(f"{key} belongs at the top of the file, above every [table]")
        if key.replace("-", "_") not in (*FIELDS, *NOT_SETTINGS):
            if isinstance(value, dict) and key[:1].isdecimal():
                raise InputError(f'a name that ends in .{key} needs quotes, as in "lr0.1" = {{ lr = 0.1 }}')
            raise unknown("setting", key, [*FIELDS, *of_study])


def _unless_stated(for_scale: dict[str, Any], later: list[dict[str, Any]]) -> dict[str, Any]:
    """The scale's settings, without those that a `later` model or variant sets itself, which override them."""
    stated = {key.replace("-", "_") for layer in later for key, value in layer.items() if not isinstance(value, dict)}
    if stated & {"epochs", "steps"}:
        stated |= {"epochs", "steps"}
    return {key: value for key, value in for_scale.items() if key == "preset" or key.replace("-", "_") not in stated}


def _table(layer: dict[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(table := layer.get(key, {}), dict):
        raise InputError(f"{key} must be a table, such as {{ name = value }}, not {table!r}")
    return with_iters(table)


def _checked_types(values: dict[str, Any], types: dict[str, Any], kind: str) -> None:
    for key, value in values.items():
        if key not in types:
            raise unknown(kind, key, types)
        if not isinstance(value, types[key]):
            raise InputError(f"{key} cannot be {value!r}")


def _checked_test(test: dict[str, Any]) -> dict[str, Any]:
    """Check a test's keys now, so that a mistake does not wait until the runs have been trained."""
    _checked_types(test, TEST_KEYS, "key of a test")
    checked({name: value for name, value in test.items() if name != "limit"})
    if "data" in test:
        from routelens.data.generated import generator_of  # late: it imports torch

        generator_of(test["data"])
    if test.get("limit", 1) < 1:
        raise InputError(f"a test's limit must be at least 1, not {test['limit']}")
    return test


def bundled_folder() -> Path:
    """A wheel has `analyses` inside the package, and a checkout has it at its top."""
    inside = Path(__file__).with_name("analyses")
    return inside if inside.is_dir() else Path(__file__).parents[2] / "analyses"


def bundled_studies() -> dict[str, Path]:
    return {path.stem: path for path in sorted(bundled_folder().glob("*.toml"))}


def read_study(name_or_path: str | Path) -> Study:
    bundled = bundled_studies()
    path = bundled.get(str(name_or_path), Path(name_or_path))
    if not path.is_file():
        if Path(f"{path}.toml").is_file():
            raise InputError(f"no study at {path}; did you mean {path}.toml?")
        raise InputError(f"no study at {path}") if path.suffix else unknown("study", str(name_or_path), bundled)
    values = read_toml(path)
    try:
        return _checked_study(path.stem, values)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _checked_study(name: str, values: dict[str, Any]) -> Study:
    _checked_types(values, STUDY_KEYS, "key")
    if missing := [key for key in ("data", "models") if not values.get(key)]:
        raise InputError(f"a study needs {missing[0]}")
    study = Study(**{"name": name, "title": name, **values})
    for metric in study.metrics:
        find_metric(str(metric))
    if wrong := [each for each in study.figures if str(each) not in FIGURES]:
        raise unknown("figure", wrong[0], FIGURES)
    for group in (study.models, study.variants, study.tests):
        for label in group:
            _table(group, label)
    if study.published and study.published not in bundled_studies():
        raise unknown("published study", study.published, bundled_studies())
    if study.baseline and study.baseline not in (names := [*study.models, *study.variants, *study.tests]):
        raise unknown("baseline", study.baseline, filter(None, names))
    for model in (each | _table(each, scale) for each in study.models.values() for scale in SCALES):
        if not isinstance(model.get("variants", []), list):
            raise InputError(f"variants must be a list of names, not {model['variants']!r}")
        if wrong := [each for each in model.get("variants", []) if str(each) not in study.variants]:
            raise unknown("variant", wrong[0], study.variants)
    for scale in SCALES:
        if not study.cells(scale) or not study.metrics:
            raise InputError("there is nothing to run or nothing to measure")
    return study
