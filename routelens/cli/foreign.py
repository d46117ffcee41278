"""`--model FILE.py:Class` and its options. Only this form runs someone's code. Imports torch: load it late."""

import logging
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from routelens.capture.discover.calls import LIBRARIES
from routelens.capture.wrappers import Adapted
from routelens.cli.weights import load_weights
from routelens.data.transforms import fitted
from routelens.errors import InputError, first_line, unknown

log = logging.getLogger("routelens")


def names_code(text: str) -> bool:
    return text.rpartition(":")[0].endswith(".py")


def open_foreign(
    model: str,
    device: torch.device,
    weights: Path | None = None,
    model_args: dict[str, Any] | None = None,
    input_size: int | None = None,
    input_mean: tuple[float, ...] = (),
    input_std: tuple[float, ...] = (),
    prepare: str | None = None,
    scores: str | None = None,
    iters_attr: str | None = None,
) -> nn.Module:
    made = find_name(model)
    with _blaming(f"{model} could not be built", "give its arguments as --model-arg NAME=VALUE"):
        built = made if isinstance(made, nn.Module) and not model_args else made(**(model_args or {}))
    if not isinstance(built, nn.Module):
        raise InputError(f"{model} gave a {type(built).__name__}, not a torch.nn.Module")
    if weights:
        load_weights(built, weights)
    else:
        log.warning("No --weights were given, so %s is as its constructor left it", model)
    steps = partial(_prepared, input_size, input_mean, input_std, find_name(prepare) if prepare else None)
    return _Guarded(built, steps, _score_picker(scores), iters_attr).to(device).eval()


def find_name(text: str) -> Any:
    """What FILE.py:name names. The file is imported, so its `if __name__ == "__main__"` part does not run."""
    if not names_code(text):
        raise InputError(f"write {text!r} as FILE.py:name")
    file, _, name = text.rpartition(":")
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise InputError(f"there is no file {file}")
    with _blaming(f"{file} could not be imported"):
        names = vars(_imported(path))
    if not callable(names.get(name)):
        own = [key for key, value in names.items() if getattr(value, "__module__", None) == names["__name__"]]
        raise unknown(f"class or function of {file}", name, own)
    return names[name]


def _imported(path: Path) -> Any:
    """Its imports work as they do for a script beside it, or in the current folder, or within its package."""
    root = path.parent
    while root != root.parent and (root.parent / "__init__.py").exists():
        root = root.parent
    in_package = (root / "__init__.py").exists()
    first = root.parent if in_package else root
    sys.path[:] = dict.fromkeys([str(first), *sys.path, str(Path.cwd()), str(path.parent), str(root.parent)])
    # A package name of our own making, since `model` or `utils` may be taken.
    package = f"_model_{abs(hash(root))}"
    if package not in sys.modules:
        sys.modules[package] = module_from_spec(ModuleSpec(package, None, is_package=True))
        sys.modules[package].__path__ = [str(root)]
    arguments, sys.argv = sys.argv, [str(path)]  # for files that parse arguments as they are imported
    try:
        return import_module(".".join([package, *path.relative_to(root).with_suffix("").parts]))
    finally:
        sys.argv = arguments


def _score_picker(text: str | None) -> Any:
    if text is None or not names_code(text):
        return int(text) if text and text.removeprefix("-").isdecimal() else text
    return find_name(text)


def _prepared(
    size: int | None,
    mean: tuple[float, ...],
    std: tuple[float, ...],
    then: Callable[[Tensor], Any] | None,
    images: Tensor,
) -> Any:
    images = fitted(images, size, "resize") if size else images
    for option, values, apply in (("--input-mean", mean, torch.sub), ("--input-std", std, torch.div)):
        if len(values) > 1 and len(values) != images.shape[1]:
            raise InputError(f"{option} was given {len(values)} times for images of {images.shape[1]} channels")
        if values:
            images = apply(images, images.new_tensor(values).view(-1, *[1] * (images.ndim - 2)))
    return images if then is None else then(images)


class _Guarded(Adapted):
    def forward(self, images: Tensor) -> Any:
        advice = "if it needs another input, see --input-size and --prepare"
        if len(images) == 1:
            advice = "a bare squeeze() drops a batch of one, so try another --batch-size or --limit"
        with _blaming(f"the model failed on a batch of shape {list(images.shape)}", advice):
            return super().forward(images)


@contextmanager
def _blaming(what: str, advice: str = "") -> Iterator[None]:
    """An error in the user's code becomes one line that says where. Its prints stay out of our tables."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [each for each in frames[1:] if not each.filename.startswith((*LIBRARIES, "<frozen"))]
        place = f" at {theirs[-1].filename}:{theirs[-1].lineno}" if theirs else ""
        ending = f"; {advice}" if advice else ""
        raise InputError(f"{what}{place}: {type(error).__name__}: {first_line(error)}{ending}") from error
