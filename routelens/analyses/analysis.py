"""What an analysis is, and the register of analyses by name."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping, Set
from copy import deepcopy
from importlib import import_module
from typing import Any, ClassVar, Self, TypeVar

import pandas as pd

from routelens.analyses.catalogue import built_in_analyses
from routelens.capture.adapter import LINKS, OUTPUTS, STEPS, Adapter
from routelens.capture.captured import CapturedBatch
from routelens.drawing import COLUMN_WIDTH, AnyFigure
from routelens.errors import InputError, unknown


class Analysis:
    """The base class of analyses. An analysis gathers something from each batch, and gives it as a table.

    A subclass must define `update` and `table`. The other methods are optional. Each iteration count and each group
    gets an instance of its own, so an analysis need not know about either. The keywords of `__init__` are its options,
    and the class's docstring introduces it in the report.
    """

    name: ClassVar[str] = ""  # set by `register_analysis`
    title: ClassVar[str] = ""  # its heading in the report
    file_name: ClassVar[str] = ""  # the name of its saved table and figure; by default, `name`
    # What it reads of a batch. With "links" alone, only the last two steps are kept, and a sweep may be much faster.
    needs: ClassVar[Set[str]] = {LINKS, STEPS, OUTPUTS}
    keys: ClassVar[tuple[str, ...]] = ("layer", "iterations")  # the columns that name a row
    columns: ClassVar[Mapping[str, str]] = {}  # the columns to show beside the keys, each with its meaning
    headline: ClassVar[tuple[str, ...]] = ()  # the columns to compare groups by and to record in training
    sweeps: ClassVar[bool] = False  # its command runs 1 to 10 iterations unless told otherwise
    one_count: ClassVar[bool] = False  # it takes one iteration count at a time
    in_report: ClassVar[bool] = True
    compares_groups: ClassVar[bool] = False  # `plot` and `summary` take the table of all groups
    # Set by the runner, before `update`.
    grouped_by: str | None = None
    layer_kind = "capsules"  # or "experts" or "slots", if all layers are of that kind

    @classmethod
    def wants_reference(cls, options: Mapping[str, Any]) -> bool:
        """Whether a command should pass the option `reference`: batches of examples that are not among those scored."""
        return "reference" in option_names(cls)

    def start(self, model: Adapter, iterations: int | None) -> None:
        """Prepare for a run. It is called once, before the instance is copied for each iteration count and group."""

    def blank(self) -> Self:
        """Return a copy of this instance, to gather one iteration count and group."""
        return deepcopy(self)

    def update(self, batch: CapturedBatch) -> None:
        """Take in one `CapturedBatch`. Raise `NotApplicable` if the analysis does not suit the model or the data."""
        raise InputError(f"{type(self).__name__} must define update()")

    def merge(self, other: Self) -> None:
        """Add what the instance `other` has gathered from other batches."""
        raise InputError(f"{type(self).__name__} defines no merge(), so its partial results cannot be merged")

    def table(self) -> pd.DataFrame:
        """Return the result so far. Columns for the iteration count and the group are added to it afterwards."""
        raise InputError(f"{type(self).__name__} must define table()")

    def details(self) -> dict[str, pd.DataFrame]:
        """Return further tables to save, each under the name of its file."""
        return {}

    def texts(self) -> dict[str, str]:
        """Return further text files to save, each under its name."""
        return {}

    def overview(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return a shorter form of `table` for printing. By default, that is the whole table."""
        return table

    def summary(self, table: pd.DataFrame) -> str:
        """Return a sentence or two that say what the `table` of one group shows."""
        return ""

    def figure_size(self, table: pd.DataFrame) -> tuple[float, float]:
        """Return the width and height of the figure, in inches."""
        return COLUMN_WIDTH, 2.4

    def drawn_table(self, table: pd.DataFrame, details: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
        """Return the table to give to `plot`. Define this if the figure also shows the `details`."""
        return table

    def plot(self, table: pd.DataFrame, figure: AnyFigure) -> None:
        """Draw the table of one group on a matplotlib figure. Without this, the `headline` columns are drawn."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"<Analysis {self.name or type(self).__name__}>"


ANALYSES: dict[str, type[Analysis]] = {}

A = TypeVar("A", bound=type[Analysis])


def register_analysis(name: str) -> Callable[[A], A]:
    """Return a class decorator that registers a subclass of `Analysis`.

    - `name`: letters, digits and hyphens, such as `"largest-link"`. `analyze`, the command line, reports, studies and
      training then know the analysis by this name.
    """
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w-]*", name):
        raise InputError(f'an analysis needs a name of letters, digits and hyphens, as in "largest-link", not {name!r}')

    def register(analysis: A) -> A:
        if name in built_in_analyses() and analysis.__module__ != built_in_analyses()[name].module:
            raise InputError(f"{name!r} is the name of a built-in analysis; choose another")
        if not (isinstance(analysis, type) and issubclass(analysis, Analysis)):
            raise InputError(f"the analysis {name!r} must be a subclass of routelens.Analysis")
        analysis.name, analysis.file_name = name, vars(analysis).get("file_name") or name
        ANALYSES[name] = analysis
        return analysis

    return register


def analysis_names() -> list[str]:
    """Return the names of the built-in analyses, followed by those that you have registered."""
    return [*built_in_analyses(), *users_analyses()]


def users_analyses() -> list[str]:
    return [name for name in ANALYSES if name not in built_in_analyses()]


def find_analysis(name: str) -> type[Analysis]:
    if name in built_in_analyses():
        import_module(built_in_analyses()[name].module)
    if name not in ANALYSES:
        raise InputError(f"{unknown('analysis', name, analysis_names())} (one of your own needs --plugin FILE.py)")
    return ANALYSES[name]


def option_names(analysis: type[Analysis]) -> list[str]:
    return list(inspect.signature(analysis).parameters)


def with_options(analysis: type[Analysis], options: Mapping[str, Any]) -> Analysis:
    """Make an instance of `analysis`, giving it only the `options` that it takes."""
    taken = {name: value for name, value in options.items() if name in option_names(analysis)}
    try:
        inspect.signature(analysis).bind(**taken)
    except TypeError as error:
        raise InputError(f"the analysis {analysis.name} cannot be set up: {error}") from None
    return analysis(**taken)
