"""`Call`: a loss's arguments, as the user gave them."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypedDict

from torch import Tensor

from shardloss._checks import as_integer, as_number, check_choice, check_floats, check_tensor
from shardloss.kernels.statistics import Needs
from shardloss.linear.logits import LinearLogits
from shardloss.losses.sparse_teacher import TopK
from shardloss.means.step_mean import StepMean
from shardloss.sharding.vocab import Vocab

Normalizer = float | Tensor | StepMean | None
_REDUCTIONS = ("mean", "sum", "none")


class Options(NamedTuple):
    """The options of the public losses, with the meanings that they have there."""

    weight: Tensor | None = None
    ignore_index: int = -100
    reduction: str = "mean"
    label_smoothing: float = 0.0
    class_dim: int | None = None
    token_weight: Tensor | None = None
    softcap: float | None = None
    temperature: float | Tensor = 1.0
    z_loss: float = 0.0
    vocab: Vocab | None = None
    normalizer: Normalizer = None
    inplace_backward: bool = False
    support: Tensor | None = None
    skip_ignored: bool = False
    teacher_softcap: float | None = None
    beta: float = 0.0
    k: int | None = None
    error: Exception | None = None  # that `checked` found

    def checked(self) -> "Options":
        """With Python's own ints and floats.

        Other ranks may be waiting for this one. So bad options give harmless ones that send the
        same messages, and an `error` for the call to raise.
        """
        if self.vocab is not None and not isinstance(self.vocab, Vocab):
            raise TypeError(
                f"vocab must be a shardloss.Vocab, got {self.vocab!r}; write Vocab(size, group)"
            )
        class_dim = None if self.class_dim is None else as_integer("class_dim", self.class_dim)
        try:
            return _converted(self, class_dim)
        except (TypeError, ValueError) as error:
            return _harmless(self, class_dim, error)


class CommonOptions(TypedDict, total=False):
    """For the overloads of the losses that can return statistics too."""

    reduction: str
    token_weight: Tensor | None
    softcap: float | None
    temperature: float | Tensor
    vocab: Vocab | None
    normalizer: Normalizer


def _converted(options: Options, class_dim: int | None) -> Options:
    cap, teacher_cap, temperature = options.softcap, options.teacher_softcap, options.temperature
    if not isinstance(temperature, Tensor):
        temperature = as_number("temperature", temperature)
    if options.weight is not None:
        check_floats("weight", options.weight)
    token_weight = options.token_weight
    if token_weight is not None and check_tensor("token_weight", token_weight).is_complex():
        raise TypeError(f"token_weight must be real, got {token_weight.dtype}")
    converted = options._replace(
        ignore_index=as_integer("ignore_index", options.ignore_index),
        label_smoothing=as_number("label_smoothing", options.label_smoothing, zero=True, most=1),
        class_dim=class_dim,
        softcap=None if cap is None else as_number("softcap", cap),
        temperature=temperature,
        z_loss=as_number("z_loss", options.z_loss, zero=True),
        normalizer=checked_normalizer(options.reduction, options.normalizer),
        teacher_softcap=None if teacher_cap is None else as_number("teacher_softcap", teacher_cap),
        k=None if options.k is None else as_integer("k", options.k, least=1),
    )
    return Options(*converted)  # torch 2.11's Dynamo cannot take the other across a graph break


def _harmless(options: Options, class_dim: int | None, error: Exception) -> Options:
    reduction = options.reduction if options.reduction in _REDUCTIONS else "mean"
    counts = options.normalizer is None or isinstance(options.normalizer, StepMean)
    plain = isinstance(options.label_smoothing, (int, float)) and options.label_smoothing == 0
    return Options(
        reduction=reduction,
        label_smoothing=0.0 if plain else 0.5,
        class_dim=class_dim,
        vocab=options.vocab,
        normalizer=None if counts or reduction != "mean" else 1.0,
        support=options.support,
        k=None if options.k is None else 1,
        error=error,
    )


def checked_normalizer(reduction: str, normalizer: Normalizer) -> Normalizer:
    check_choice("reduction", reduction, _REDUCTIONS)
    if normalizer is None:
        return None
    if reduction != "mean":
        raise ValueError(
            f"normalizer replaces the denominator of a mean, but reduction is {reduction!r}; "
            "use reduction='mean' or drop normalizer"
        )
    if not isinstance(normalizer, (Tensor, StepMean)):
        return as_number("normalizer", normalizer)
    if isinstance(normalizer, Tensor) and normalizer.numel() != 1:
        raise ValueError(f"normalizer must have one element, got shape {tuple(normalizer.shape)}")
    return normalizer


# An objective that is linear in the statistics: the factor of each, by name. It is quicker than a
# function, and keeps three matmuls under torch.compile.
Factors = Mapping[str, float]


class Function(NamedTuple):
    """An objective: ``compute(stats, *extras)`` is each token's loss."""

    compute: Callable[..., Tensor]
    extras: tuple[object, ...] = ()  # as in `token_loss`
    is_users: bool = False  # then it may raise, or mix tokens


# What a call's `target` holds.
INDEX = "an index"
INDICES = "indices"  # one or K for each token, or none
PROBABILITIES = "probabilities"
TOP_K = "a teacher's top classes"


class Call(NamedTuple):
    input: Tensor | LinearLogits
    target: Tensor | TopK | None
    options: Options  # checked
    objective: Factors | Function | None  # None where the result is the statistics
    needs: Needs = ()  # for a function, or as the result
    logged: Needs = ()  # returned beside the loss, as constants
    target_kind: str = INDEX
    teacher: Tensor | LinearLogits | None = None  # for the statistic `divergence`
    normalized: bool = False  # whether `input` holds log-probabilities already
    kind: str = "cross entropy"  # by which a `DeferredMean` tells the terms of a step apart

    @property
    def extras(self) -> tuple[object, ...]:
        return self.objective.extras if isinstance(self.objective, Function) else ()

    def arguments(self) -> list[object]:
        return [self.input, self.target, self.teacher, *self.options, *self.extras]

    def read_in_backward(self) -> list[object]:
        """The arguments that backward may read as they are. It has copies of the others."""
        found: list[object] = [self.target, self.options.weight]
        for logits in (self.input, self.teacher):
            found += list(logits._layer()) if isinstance(logits, LinearLogits) else [logits]
        return found
