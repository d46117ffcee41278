"""Users' Python files: plugins and models. They run only when a user names them."""

import ast
import atexit
import gc
import hashlib
import os
import site
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout, suppress
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from routelens.errors import InputError, JobError, first_line, unknown
from routelens.files import shareable_path

_FOLDERS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), Path(__file__).parent)
INSTALLED = tuple(f"{folder}{os.sep}" for folder in _FOLDERS)  # code that is not the user's own


def import_file(path: Path) -> ModuleType:
    """Run a Python file afresh. It may import from beside it, from the current folder, or from its package."""
    atexit.unregister(gc.freeze)  # the command line's quick exit would not flush the files that this code leaves open
    path = path.resolve()
    root = path.parent
    while root != root.parent and (root.parent / "__init__.py").exists():
        root = root.parent
    first = root.parent if (root / "__init__.py").exists() else root
    sys.path[:] = dict.fromkeys([str(first), *sys.path, str(Path.cwd()), str(path.parent), str(root.parent)])
    # A package name of our own making, since `model` or `utils` may be taken.
    package = f"_user_{hashlib.sha256(bytes(root)).hexdigest()[:12]}"
    if package not in sys.modules:
        sys.modules[package] = module_from_spec(ModuleSpec(package, None, is_package=True))
        sys.modules[package].__path__ = [str(root)]
    parent = ".".join([package, *path.parent.relative_to(root).parts])
    name = f"{parent}.{path.stem.replace('.', '_')}"
    spec = spec_from_file_location(name, path, loader=SourceFileLoader(name, str(path)))
    assert spec is not None
    arguments, sys.argv = sys.argv, [str(path)]  # for files that parse arguments as they are imported
    try:
        import_module(parent)
        module = sys.modules[name] = module_from_spec(spec)
        exec(compile(path.read_bytes(), path, "exec"), vars(module))  # a cached copy could miss a quick edit
        return module
    finally:
        sys.argv = arguments


def names_code(text: str) -> bool:
    """Whether `text` has the form FILE.py:name."""
    return text.rpartition(":")[0].endswith(".py")


def source_file(text: str) -> Path:
    """The file of FILE.py:name."""
    if not names_code(text):
        raise InputError(f"write {text!r} as FILE.py:name")
    file = text.rpartition(":")[0]
    if not (path := Path(file).expanduser().resolve()).is_file():
        raise InputError(f"there is no file {file}")
    return path


def short_name(text: str) -> str:
    """FILE.py:name without the file's folder."""
    file, _, name = text.rpartition(":")
    return f"{Path(file).name}:{name}"


def find_name(text: str) -> Any:
    """The class or function that FILE.py:name names. The file's `if __name__ == "__main__"` part does not run."""
    path, (file, _, name) = source_file(text), text.rpartition(":")
    with blaming(f"{file} could not be imported"), redirect_stdout(sys.stderr):
        names = vars(_imported(path, path.stat().st_mtime_ns))
    if not callable(names.get(name)):
        own = [key for key, value in names.items() if getattr(value, "__module__", None) == names["__name__"]]
        raise unknown(f"class or function of {file}", name, own)
    return names[name]


@cache
def _imported(path: Path, changed: int) -> ModuleType:
    """Import a file only once until it is `changed`, since several options may name it."""
    return import_file(path)


def construct(made: Any, name: str, arguments: Mapping[str, Any]) -> Any:
    """Call a user's class or function with the `arguments`, and return the model. A ready model is passed through."""
    from torch import nn  # late: the command line starts without it

    advice = "give its arguments as --model-arg NAME=VALUE"
    with blaming(f"{name} could not be built", advice), redirect_stdout(sys.stderr):
        built = made if isinstance(made, nn.Module) and not arguments else made(**arguments)
    if not isinstance(built, nn.Module):
        raise InputError(f"{name} gave a {type(built).__name__}, not a torch.nn.Module")
    return built


def run_plugins(paths: Iterable[Path]) -> None:
    for path in paths:
        with blaming(f"the plugin {path} failed", quote_ours=True):
            import_file(path)


@contextmanager
def blaming(what: str, advice: str = "", quote_ours: bool = False) -> Iterator[None]:
    """Turn an error in the user's code into one line that says where it happened.

    Our own errors pass through unchanged, unless `quote_ours` is set.
    """
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, JobError) or (isinstance(error, InputError) and not quote_ours):
            raise
        ending = f"; {advice}" if advice else ""
        raise InputError(f"{what}{_described(error)}{ending}") from error


@contextmanager
def blaming_plugins(what: str) -> Iterator[None]:
    """As `blaming`, but only for an error that passed through a user's file."""
    try:
        yield
    except (InputError, JobError, MemoryError):
        raise
    except Exception as error:
        if not _place(error):
            raise
        raise InputError(f"{what}{_described(error)}") from error


def _described(error: BaseException) -> str:
    return f"{_place(error)}: {type(error).__name__}: {first_line(error)}"


def _place(error: BaseException) -> str:
    """Names the last line of the user's own code that the error passed through. It is empty if there is none."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [each for each in frames if not each.filename.startswith((*INSTALLED, "<frozen", "pandas/"))]
    return f" at {shareable_path(theirs[-1].filename)}:{theirs[-1].lineno}" if theirs else ""


def source_digest(files: Iterable[Path]) -> str:
    """A digest of those Python files, and of all the user's own files that they import, however indirectly."""
    waiting, texts = [file.resolve() for file in files], {}
    while waiting:
        if (file := waiting.pop()) not in texts:
            texts[file] = file.read_bytes().replace(b"\r\n", b"\n")
            waiting += _imported_files(file, texts[file])
    return hashlib.sha256(b"\0".join(sorted(texts.values()))).hexdigest()[:16]


def files_of(kind: type) -> list[Path]:
    """The user's files in which a class and its bases are written."""
    names = (getattr(sys.modules.get(each.__module__), "__file__", None) for each in kind.__mro__)
    return [Path(name) for name in names if name and not name.startswith(INSTALLED) and Path(name).is_file()]


def _imported_files(file: Path, text: bytes) -> Iterator[Path]:
    """The user's files that `file` imports. They are read from its `text`, so imports inside functions count."""
    with suppress(SyntaxError):  # whoever runs the file will be told
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import | ast.ImportFrom):
                base, level = (node.module or "", node.level) if isinstance(node, ast.ImportFrom) else ("", 0)
                for alias in node.names:
                    parts = f"{base}.{alias.name}".strip(".").split(".")
                    for root in [file.parents[level - 1]] if level else _roots(parts[0], file):
                        stems = (root.joinpath(*parts[: n + 1]) for n in range(len(parts)))
                        paths = (path for stem in stems for path in (stem.with_suffix(".py"), stem / "__init__.py"))
                        yield from (path for path in paths if path.is_file() and not str(path).startswith(INSTALLED))


def _roots(name: str, importer: Path) -> list[Path]:
    """The folders in which a top-level module may lie."""
    roots = [importer.parent]
    with suppress(ImportError, ValueError):
        if spec := find_spec(name):
            roots += [Path(place).resolve().parent for place in spec.submodule_search_locations or [spec.origin or ""]]
    return roots
