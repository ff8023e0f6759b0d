"""Replaces some of a framework's functions, once they are seen to do what ours do."""

import contextlib
import dataclasses
import functools
import importlib
import importlib.abc
import importlib.metadata
import inspect
import pkgutil
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType
from typing import Any

import torch
from torch import Tensor


@functools.cache  # so that each process hears it once
def say_if_untested(distribution: str, oldest: str, newest: str) -> None:
    """Call it once the hooks have passed their checks. A `newest` of "0.21" admits 0.21.3."""
    framework = Framework(distribution, oldest if oldest == newest else f"{oldest} to {newest}")
    if not framework.is_tested():
        warnings.warn(
            f"shardloss is tested with {distribution} {framework.versions}, and this is "
            f"{installed_version(distribution)}. Its hooks were checked by what they do, "
            "and passed",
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


@dataclasses.dataclass
class Framework:
    package: str
    versions: str  # the tested ones: "0.4", or "1.17 to 1.21"

    @property
    def bounds(self) -> tuple[str, str]:
        oldest, _, newest = self.versions.partition(" to ")
        return oldest, newest or oldest

    def is_tested(self) -> bool:
        first, last = map(_release, self.bounds)
        found = _release(installed_version(self.package)) + (0,) * len(first + last)
        return first <= found[: len(first)] and found[: len(last)] <= last

    def say_if_untested(self) -> None:
        say_if_untested(self.package, *self.bounds)

    def changed(self, problem: str) -> RuntimeError:
        return RuntimeError(
            f"{self.package}'s hook has changed: {problem}. shardloss supports {self.package} "
            f"{self.versions}, and this is {installed_version(self.package)}"
        )


@dataclasses.dataclass
class Hooks(Framework):
    """Each key is a path of the form ``"module:attribute"`` or ``"module:Class.attribute"``."""

    callers: Mapping[str, str]  # a name that each of these functions must use
    replacements: Mapping[str, Callable[[Any], Any]]  # each makes ours from the stock object
    imported: tuple[str, ...] = ()  # replacements that other modules bind by `from ... import`
    swapped: dict[str, tuple[Any, Any]] = dataclasses.field(default_factory=dict)  # stock, ours
    waiting: "_AfterImport | None" = None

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
        for path, name in self.callers.items():
            if not _uses(getattr(inspect.unwrap(self._find(path)), "__code__", None), name):
                raise self.changed(f"{path} does not use {name}")
        stock = {path: self._find(path) for path in self.replacements}
        self.swapped = {path: (x, self.replacements[path](x)) for path, x in stock.items()}
        for path, (old, new) in self.swapped.items():
            self._rebind(path, old, new)

    def install_with(self, module: str) -> None:
        """Installs them now if `module` has been imported, and otherwise as soon as it is."""
        if module in sys.modules:
            self.install()
        elif self.waiting is None:
            self.waiting = _AfterImport(module, self.install)
            sys.meta_path.insert(0, self.waiting)

    def remove(self) -> None:
        if self.waiting is not None:
            sys.meta_path.remove(self.waiting)
            self.waiting = None
        for path, (stock, ours) in self.swapped.items():
            self._rebind(path, ours, stock)
        self.swapped = {}

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        """A block in which the framework has its own functions."""
        swapped = self.swapped
        self.remove()
        try:
            yield
        finally:
            self.swapped = swapped
            for path, (stock, ours) in swapped.items():
                self._rebind(path, stock, ours)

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


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, module: str, callback: Callable[[], None]) -> None:
        self._module, self._callback = module, callback

    def find_spec(self, name: str, *args: Any, **kwargs: Any) -> ModuleSpec | None:
        if name != self._module:
            return None
        specs = (x.find_spec(name, *args, **kwargs) for x in sys.meta_path if x is not self)
        spec = next(filter(None, specs), None)
        if spec is not None:
            spec.loader = _Then(spec.loader, self._callback)  # type: ignore[assignment]
        return spec


class _Then:
    """A loader that calls `callback` once it has run the module."""

    def __init__(self, loader: Any, callback: Callable[[], None]) -> None:
        self._loader, self._callback = loader, callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        self._callback()


class StandIn:
    """Calls `ours` with the arguments of `stock`, by name.

    So a further parameter does no harm until it is given a value.
    """

    def __init__(self, framework: Framework, stock: Any, ours: Callable[..., Any]) -> None:
        self._framework, self._ours = framework, ours
        self._name = getattr(stock, "__name__", repr(stock))
        self._stock = getattr(stock, "apply", stock)
        self._known = set(inspect.signature(ours).parameters)
        # An autograd function's `apply` takes anything, and passes it on to `forward`.
        forward = getattr(getattr(self._stock, "__self__", None), "forward", None)
        with refusing_errors(framework, self._name):
            parameters = list(inspect.signature(forward or stock).parameters.values())
            self._signature = inspect.Signature(parameters[forward is not None :])

    def check(self, trial: Mapping[str, object], tolerance: float = 1e-4) -> "StandIn":
        """Raises unless both do alike, on those arguments of `trial` that both take."""
        shared = trial.keys() & self._signature.parameters.keys() & self._known
        with refusing_errors(self._framework, self._name):
            call = self._signature.bind(**{name: trial[name] for name in shared})
            call.apply_defaults()
            ours, theirs = (_results(function, call) for function in (self, self._stock))
            torch.testing.assert_close(ours, theirs, rtol=10 * tolerance, atol=tolerance)
        return self

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        call = self._signature.bind(*args, **kwargs)
        for name in call.arguments.keys() - self._known:
            value, default = call.arguments[name], self._signature.parameters[name].default
            if isinstance(value, Tensor) or value != default:
                raise self._framework.changed(f"{self._name} was given {name}, which is new")
        call.apply_defaults()
        return self._ours(**{name: x for name, x in call.arguments.items() if name in self._known})


@contextlib.contextmanager
def refusing_errors(framework: Framework, hook: str) -> Iterator[None]:
    """A block that tries a hook. Any error in it means that the hook has changed."""
    try:
        yield
    except Exception as error:
        problem = str(error).partition("\n")[0]
        raise framework.changed(f"{hook} does not do what shardloss would ({problem})") from error


def _results(function: Callable[..., object], call: inspect.BoundArguments) -> list[object]:
    """Its outputs, and the gradients of a mix of them."""
    leaves = [x for x in call.arguments.values() if isinstance(x, Tensor) and x.requires_grad]
    with torch.enable_grad(), torch.autocast(leaves[0].device.type, enabled=False):
        result = function(*call.args, **call.kwargs)
        outputs = list(result) if isinstance(result, tuple) else [result]
        smooth = [x for x in outputs if isinstance(x, Tensor) and x.requires_grad]
        mix = torch.stack([(x + i).square().sum() for i, x in enumerate(smooth)]).sum()
        return [*outputs, *torch.autograd.grad(mix, leaves)]


def _owner_and_name(path: str) -> tuple[Any, str]:
    module, _, attributes = path.partition(":")
    owner, _, name = attributes.rpartition(".")
    return pkgutil.resolve_name(f"{module}:{owner}"), name


def _uses(code: Any, name: str) -> bool:
    """Whether `code`, or a function defined in it, looks up or imports `name`."""
    if not isinstance(code, CodeType):
        return False
    return name in code.co_names or any(_uses(inner, name) for inner in code.co_consts)
