"""Which of a model's scores stands for each class of the data."""

from dataclasses import dataclass

import torch
from torch import Tensor

from routelens.data.catalogue import SOURCES
from routelens.data.dataset import Dataset, are_numbers, class_numbers
from routelens.errors import NotApplicable


@dataclass(frozen=True)
class ModelClasses:
    """What a model records about its classes. A user's own model records nothing."""

    names: tuple[str, ...] | None = None
    trained_on: str = ""  # the name of a data set

    def places(self, labels: Tensor, data: Dataset | None, scores: int | None) -> Tensor:
        """Turn `labels` into positions among the model's `scores` classes. A negative label means none, and stays."""
        lookup = self._lookup(data, scores)
        if lookup is None or labels.dtype == torch.bool:
            return labels
        numbers, inverse = labels.unique(return_inverse=True)
        for number in numbers.tolist():
            if number >= 0 and number not in lookup:
                name = data.classes[class_numbers(data.classes).index(number)] if data else str(number)
                raise NotApplicable(f"the data has the class {name!r}, but the model has only: {_listed(self.names)}")
        return numbers.new_tensor([lookup.get(number, number) for number in numbers.tolist()])[inverse]

    def caveat(self, data: Dataset | None) -> str:
        """A note for when one side names its classes and the other only numbers them. Otherwise it is empty."""
        if data is None or self.names is None or are_numbers(data.classes) == are_numbers(self.names):
            return ""
        return f"Classes were matched by their order, because {self._contrast(data)}."

    def _contrast(self, data: Dataset) -> str:
        return f"the classes of {data.name} ({_listed(data.classes)}) are not the model's ({_listed(self.names)})"

    def _lookup(self, data: Dataset | None, scores: int | None) -> dict[int, int] | None:
        """Each class number's position among the scores, or None if the numbers are those positions already."""
        numbers = class_numbers(data.classes) if data else []
        by_order = {number: place for place, number in enumerate(numbers)}
        if self.names is None:
            # Three scores for the classes 3, 5 and 8 can only be in that order.
            return by_order if len(numbers) == scores and max(numbers) >= len(numbers) else None
        own = {number: place for place, number in enumerate(class_numbers(self.names))}
        if data is None:
            return None if all(number == place for number, place in own.items()) else own
        if are_numbers(data.classes) == are_numbers(self.names):
            if are_numbers(self.names):
                return own
            pairs = zip(numbers, data.classes, strict=True)
            return {number: self.names.index(name) for number, name in pairs if name in self.names}
        if data.name in SOURCES and self.trained_on in SOURCES:  # MNIST's digits are names, not places
            raise NotApplicable(self._contrast(data))
        if are_numbers(data.classes):
            return own
        if len(numbers) != len(self.names):
            raise NotApplicable(self._contrast(data))
        return by_order


def _listed(names: tuple[str, ...] | None) -> str:
    shown = list(names or ())
    return ", ".join(shown if len(shown) <= 4 else [*shown[:3], f"... {shown[-1]}"])
