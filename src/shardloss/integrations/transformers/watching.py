"""Sees the losses that a model or a subclass calls, and gives them the Trainer's options."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardloss import _private
from shardloss.integrations.logged import stat_sums
from shardloss.kernels.contract import compute_dtype
from shardloss.losses.cross_entropy import cross_entropy
from shardloss.means import observed
from shardloss.means.observed import observing
from shardloss.means.shadows import Shadows

_NAMES = "cross_entropy binary_cross_entropy binary_cross_entropy_with_logits kl_div"
_LOSSES = frozenset(
    x for k, x in vars(F).items() if k.split("_")[-1] == "loss" or k in _NAMES.split()
)
_CROSS_ENTROPY = inspect.signature(F.cross_entropy)
_OPTIONS = ("input", "target", "weight", "ignore_index", "label_smoothing")


class Watching(TorchFunctionMode):
    """The options go to the first cross entropy that they fit, and to any other as wide."""

    def __init__(
        self, class_weight: Tensor | None = None, smoothing: float = 0.0, logs_stats: bool = False
    ) -> None:
        super().__init__()
        self.class_weight, self.smoothing, self.logs_stats = class_weight, smoothing, logs_stats
        self.stats: list[Tensor] = []  # as `stat_sums` gives them
        self.changed = 0  # how many cross entropies have got the options
        self._classes = None if class_weight is None else len(class_weight)

    @property
    def has_options(self) -> bool:
        return self.class_weight is not None or self.smoothing != 0 or self.logs_stats

    @contextlib.contextmanager
    def observing(self, *, without_gradients: bool, compiled: bool = False) -> Iterator[None]:
        """A mode costs host time in every op, so an ordinary training step runs without one."""
        before = observing.on, observing.shadows
        observing.on, observing.shadows = True, Shadows() if without_gradients else None
        is_on = without_gradients or compiled or self.has_options
        try:
            with self if is_on else contextlib.nullcontext():
                yield
        finally:
            observing.on, observing.shadows = before

    def unwatched(self, function: Callable[..., object]) -> Callable[..., object]:
        """For work that computes no loss, such as a backbone's."""

        @functools.wraps(function)
        def call(*args: object, **kwargs: object) -> object:
            if _private.tensors.innermost_function_mode() is not self:
                return function(*args, **kwargs)
            self.__exit__(None, None, None)
            try:
                return function(*args, **kwargs)
            finally:
                self.__enter__()

        return call

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            if function not in _LOSSES or not _private.compiler.can_break_graph():
                return function(*args, **kwargs)
            _stop_compiling()
        if function is F.cross_entropy:
            return self._cross_entropy(args, kwargs)
        if observing.shadows is None:
            return function(*args, **kwargs)
        return observing.shadows.run(function, args, kwargs, function in _LOSSES)

    def _cross_entropy(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Tensor:
        bound = _CROSS_ENTROPY.bind(*args, **kwargs)
        bound.apply_defaults()
        call = bound.arguments
        logits, target, reduction = call["input"], call["target"], call["reduction"]
        if call["size_average"] is not None or call["reduce"] is not None:
            reduction = _private.tensors.legacy_reduction(call["size_average"], call["reduce"])
        classes = logits.shape[min(1, logits.dim() - 1)]
        fits = self.has_options and self._classes in (None, classes)
        if fits:
            self._classes, self.changed = classes, self.changed + 1
            call["label_smoothing"] = call["label_smoothing"] or self.smoothing
            if self.class_weight is not None:
                if call["weight"] is not None or reduction != "mean":
                    raise ValueError(
                        "class_weight cannot be added to a cross entropy that has a weight of its "
                        "own, or that is not reduced to its mean; pass it there instead"
                    )
                # In half precision the weights, and their sum, would be rounded.
                call["input"] = logits.to(compute_dtype(logits.dtype))
                call["weight"] = self.class_weight.to(target.device, call["input"].dtype)
        if fits and self.logs_stats:
            options = {name: call[name] for name in _OPTIONS} | {"reduction": reduction}
            loss, stats = cross_entropy(**options, return_stats=True)
            self.stats.append(stat_sums(stats, target, call["ignore_index"]))
        else:
            loss = F.cross_entropy(**call)
        if reduction == "mean":
            count = len(target.reshape(-1)) / classes
            if not target.is_floating_point():
                count = count_of(target, call["weight"], call["ignore_index"])  # type: ignore[assignment]
            return observed.noted(loss, observed.Note(count))
        return observed.noted(loss, observed.Note()) if reduction == "sum" else loss


@_private.compiler.breaks_graph
def _stop_compiling() -> None:
    """A compiled loss has no graph to read. The compiler comes back when its own call returns."""
    _private.compiler.swap_compiler(None)


def count_of(target: Tensor, class_weight: Tensor | None, ignore_index: int = -100) -> Tensor:
    """What a cross entropy's mean divides by."""
    scored = target != ignore_index
    if class_weight is None:
        return scored.sum()
    # The loss will report a label that is out of range.
    weights = class_weight.to(target.device, torch.float64)[target.clamp(0, len(class_weight) - 1)]
    return weights.where(scored, 0).sum()
