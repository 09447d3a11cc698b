"""The three registries: model kinds, ensemble methods and shared tasks.

Each fills itself on first use by importing every file of one folder, so a new entry needs no change elsewhere. This is
also the only way in which a lower layer reaches a higher one: by name, while the program runs.
"""

import functools
import importlib
import pkgutil
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from polarkit.ensembling.method import EnsembleMethod
    from polarkit.models.kind import ModelKind
    from polarkit.tasks import SharedTask


class Registry[Entry](Mapping[str, Entry]):
    """Objects by their `name`."""

    def __init__(self, package: str) -> None:
        self._package = package
        self._entries: dict[str, Any] = {}

    def register[Class: type](self, cls: Class) -> Class:
        """A class decorator, which adds one instance of the class."""
        entry = cls()
        self._entries[entry.name] = entry
        return cls

    def __getitem__(self, name: str) -> Entry:
        _import_all(self._package)
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        _import_all(self._package)
        # The order of registration would depend on which file a program happened to import first.
        return iter(sorted(self._entries))

    def __len__(self) -> int:
        return sum(1 for _ in self)


@functools.cache
def _import_all(package: str) -> None:
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}."):
        importlib.import_module(module.name)


MODEL_KINDS: "Registry[ModelKind]" = Registry("polarkit.models.kinds")
ENSEMBLE_METHODS: "Registry[EnsembleMethod]" = Registry("polarkit.ensembling.methods")
SHARED_TASKS: "Registry[SharedTask]" = Registry("polarkit.shared_tasks")
