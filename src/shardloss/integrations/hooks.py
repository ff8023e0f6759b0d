"""Replaces some of a framework's functions, once they are seen to be the ones we know."""

import dataclasses
import functools
import importlib
import importlib.metadata
import inspect
import pkgutil
import re
import sys
import warnings
from collections.abc import Callable, Mapping
from types import CodeType
from typing import Any

import torch
from torch import Tensor


@functools.cache  # so that each process hears it once
def say_if_untested(distribution: str, oldest: str, newest: str) -> None:
    """Call it once the hooks have passed their checks. A `newest` of "0.21" admits 0.21.3."""
    version, first, last = installed_version(distribution), _release(oldest), _release(newest)
    found = _release(version) + (0,) * len(first + last)
    if not (first <= found[: len(first)] and found[: len(last)] <= last):
        warnings.warn(
            f"shardloss is tested with {distribution} {_span(oldest, newest)}, and this is "
            f"{version}. Its hooks were checked by what they do, and passed",
            stacklevel=3,
        )


def installed_version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:  # a checkout on the path
        return "an unknown version"


def _release(version: str) -> tuple[int, ...]:
    numbers = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, numbers[0].split("."))) if numbers else ()


def _span(oldest: str, newest: str) -> str:
    return oldest if oldest == newest else f"{oldest} to {newest}"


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


class StandIn:
    """Calls `ours` with the arguments of `stock`, by name, once both have done alike on a trial.

    So a further parameter does no harm until it is given a value.
    """

    def __init__(
        self, hooks: Hooks, stock: Any, ours: Callable[..., object], trial: Mapping[str, object]
    ) -> None:
        self._hooks, self._ours, self._name = hooks, ours, getattr(stock, "__name__", repr(stock))
        self._known = inspect.signature(ours).parameters
        try:
            parameters = list(
                inspect.signature(getattr(stock, "forward", stock)).parameters.values()
            )
            self._signature = inspect.Signature(parameters[hasattr(stock, "forward") :])
            call = self._signature.bind(
                **{
                    k: x
                    for k, x in trial.items()
                    if k in self._signature.parameters and k in self._known
                }
            )
            call.apply_defaults()
            theirs = _results(getattr(stock, "apply", stock), call.args)
            torch.testing.assert_close(_results(self, call.args), theirs, rtol=1e-3, atol=1e-4)
        except Exception as error:
            problem = str(error).partition("\n")[0]
            raise hooks.changed(
                f"{self._name} does not do what shardloss would ({problem})"
            ) from error

    def __call__(self, *args: object, **kwargs: object) -> object:
        given = self._signature.bind(*args, **kwargs).arguments
        for name in given.keys() - self._known.keys():
            value, default = given[name], self._signature.parameters[name].default
            if isinstance(value, Tensor) or value != default:
                raise self._hooks.changed(f"{self._name} was given {name}, which is new")
        return self._ours(**{name: x for name, x in given.items() if name in self._known})


def _results(function: Callable[..., object], args: tuple[object, ...]) -> list[object]:
    """Its outputs, and the gradients of a mix of them."""
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        result = function(*args)
        outputs = list(result) if isinstance(result, tuple) else [result]
        smooth = [x for x in outputs if isinstance(x, Tensor) and x.requires_grad]
        mix = torch.stack([(x + i).square().sum() for i, x in enumerate(smooth)]).sum()
        leaves = [x for x in args if isinstance(x, Tensor) and x.requires_grad]
        return [*outputs, *torch.autograd.grad(mix, leaves)]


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
