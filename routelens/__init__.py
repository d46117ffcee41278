"""See what routing does inside a capsule network."""

import sys
from types import ModuleType

import lazy_loader

__version__ = "0.1.0"

# The names in __init__.pyi load on first use, so that `routelens --help` does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


class _Package(ModuleType):
    def __setattr__(self, name: str, value: object) -> None:
        # Importing the subpackage `capture` would otherwise hide the function of that name.
        if not (name in __all__ and isinstance(value, ModuleType)):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
