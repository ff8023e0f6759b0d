"""Replaces some of a framework's functions, once they are seen to be the ones we know."""

import dataclasses
import importlib
import inspect
import pkgutil
import sys
from collections.abc import Callable, Mapping
from types import CodeType
from typing import Any


@dataclasses.dataclass
class Hooks:
    """Each key is a path of the form ``"module:attribute"`` or ``"module:Class.attribute"``."""

    package: str
    versions: str
    parameters: Mapping[str, str]  # what each of these functions must take
    callers: Mapping[str, str]  # a name that each of these functions must use
    replacements: Mapping[str, Callable[[Any], Any]]  # each makes ours from the stock object
    imported: tuple[str, ...] = ()  # replacements that other modules bind by `from ... import`
    swapped: dict[str, tuple[Any, Any]] = dataclasses.field(default_factory=dict)  # stock, ours

    def install(self) -> None:
        """Replaces all or nothing."""
        try:
            importlib.import_module(self.package)
        except ModuleNotFoundError as error:
            if error.name != self.package:
                raise
            raise ModuleNotFoundError(
                f"{self.package} is not installed; shardloss supports {self.package} "
                f"{self.versions}",
                name=self.package,
            ) from None
        if self.swapped:
            for path, (_, ours) in self.swapped.items():
                if self._find(path) is not ours:
                    raise self.changed(f"something else has replaced {path} since patch()")
            return
        for path, expected in self.parameters.items():
            if (found := _parameters(self._find(path))) != expected:
                raise self.changed(f"{path} takes ({found}), where ({expected}) was expected")
        for path, name in self.callers.items():
            if not _uses(getattr(inspect.unwrap(self._find(path)), "__code__", None), name):
                raise self.changed(f"{path} does not use {name}")
        stock = {path: self._find(path) for path in self.replacements}
        self.swapped = {path: (x, self.replacements[path](x)) for path, x in stock.items()}
        for path, (old, new) in self.swapped.items():
            self._rebind(path, old, new)

    def remove(self) -> None:
        for path, (stock, ours) in self.swapped.items():
            self._rebind(path, ours, stock)
        self.swapped = {}

    def changed(self, problem: str) -> RuntimeError:
        version = getattr(sys.modules.get(self.package), "__version__", "an unknown version")
        return RuntimeError(
            f"{self.package}'s hook has changed: {problem}. shardloss supports {self.package} "
            f"{self.versions}, and this is {version}"
        )

    def _find(self, path: str) -> Any:
        try:
            return inspect.getattr_static(*_owner_and_name(path))
        except (ImportError, AttributeError) as error:
            raise self.changed(f"{path} cannot be loaded ({error})") from error

    def _rebind(self, path: str, old: Any, new: Any) -> None:
        owner, name = _owner_and_name(path)
        others = list(sys.modules.values()) if path in self.imported else []
        for each in (owner, *others):
            # Static, since a lazy module would import whatever it is asked for.
            if inspect.getattr_static(each, name, None) is old:
                setattr(each, name, new)


def _owner_and_name(path: str) -> tuple[Any, str]:
    module, _, attributes = path.partition(":")
    owner, _, name = attributes.rpartition(".")
    return pkgutil.resolve_name(f"{module}:{owner}"), name


def _parameters(function: Any) -> str:
    # An autograd function's `apply` takes anything, and passes it on to `forward`.
    function = getattr(getattr(function, "__self__", None), "forward", function)
    names = inspect.signature(function).parameters if callable(function) else ()
    return ", ".join(name for name in names if name not in ("self", "ctx"))


def _uses(code: Any, name: str) -> bool:
    """Whether `code`, or a function defined in it, looks up or imports `name`."""
    if not isinstance(code, CodeType):
        return False
    return name in code.co_names or any(_uses(inner, name) for inner in code.co_consts)
