"""From models and images to a report."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import nn

from routelens.errors import InputError
from routelens.report.page import Report
from routelens.report.survey import survey


def build_report(
    models: nn.Module | Mapping[str, nn.Module],
    batches: Iterable[Any] | None = None,
    reference: Iterable[Any] | None = None,
    **options: Any,
) -> Report:
    """A report on one model, or on several by name. `options` are those of `survey`."""
    named = {type(models).__name__: models} if isinstance(models, nn.Module) else models
    if not isinstance(named, Mapping) or not named:
        raise InputError("give one model, or a dict of models by name")
    if len(named) > 1 and (isinstance(batches, Iterator) or isinstance(reference, Iterator)):
        raise InputError("several models need batches that can be read more than once, such as a list or DataLoader")
    return Report({str(name): survey(model, batches, reference, **options) for name, model in named.items()})
