"""`TopK`: a teacher's cached top classes."""

import dataclasses
from collections.abc import Iterator

import torch
from torch import Tensor

from shardloss._checks import check_floats, check_tensor
from shardloss.kernels.token_contract import NO_TARGET
from shardloss.sharding.faults import Faults

# The most that rounding makes of a log-probability, and of a sum of bf16 probabilities.
_LOGPROB_ROUNDING, _PROBS_ROUNDING = 1e-3, 1.01


@dataclasses.dataclass(frozen=True, eq=False)
class TopK:
    """A teacher that is known only at K classes a token. It serves the forward KL.

    By default the teacher is ``softmax(logprobs / temperature)`` over its K classes and the student
    spans the whole vocabulary: the dense formula, with the teacher at ``-inf`` elsewhere.

    Args:
        indices: ``[..., K]`` global classes, distinct for each token, the same on all class shards.
        logprobs: ``[..., K]``; logits will do if the teacher is renormalised, but probabilities
            raise. ``-inf`` marks an unused slot, whose index is not read.
        renormalize_teacher: If False, `logprobs` are used as they are, with no temperature. The
            sum is then the dense KL's terms at these classes, and can be negative.
        renormalize_student: If True, the student too is a softmax over the K classes alone.

    >>> teacher = shardloss.TopK(torch.tensor([[0, 3]]), torch.tensor([[0.4, 0.4]]).log())
    >>> shardloss.distillation_loss(torch.zeros(1, 4), teacher)
    tensor(0.6931)
    """

    indices: Tensor
    logprobs: Tensor
    _: dataclasses.KW_ONLY
    renormalize_teacher: bool = True
    renormalize_student: bool = False

    def __post_init__(self) -> None:
        check_tensor("TopK indices", self.indices)
        check_floats("TopK logprobs", self.logprobs)
        if self.indices.dtype not in (torch.int64, torch.int32):
            raise TypeError(f"TopK indices must be int64 or int32, got {self.indices.dtype}")
        shapes = tuple(self.indices.shape), tuple(self.logprobs.shape)
        if shapes[0] != shapes[1] or not shapes[0] or not shapes[0][-1]:
            raise ValueError(
                f"TopK indices and logprobs must both be [..., K] with K > 0, got shapes {shapes}"
            )

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.indices, self.logprobs))


def check_values(teacher: TopK, targets: Tensor, values: Tensor, faults: Faults) -> None:
    """`targets` and `values` are this rank's, with `NO_TARGET` and zero in an unused slot."""
    # Probabilities would pass for nearly equal logits, and teach next to nothing.
    if not teacher.renormalize_teacher:
        faults.check("not_logprobs", values > _LOGPROB_ROUNDING, values)
    elif values.shape[-1] > 1:  # one class gets all the probability, whatever its value
        like_probs = ((values.amin(-1) >= 0) & (values.sum(-1) <= _PROBS_ROUNDING)).all()
        faults.check("probabilities", like_probs & (values > 0), values)
    ordered = targets.sort(-1).values
    earlier, later = (ordered.narrow(-1, i, teacher.indices.shape[-1] - 1) for i in (0, 1))
    faults.check("repeat", (earlier == later) & (later != NO_TARGET), later)


def renormalized(logits: Tensor, used: Tensor) -> Tensor:
    """The log-softmax over the used slots. A token with none must not give NaN gradients."""
    return logits.where(used, torch.finfo(logits.dtype).min).log_softmax(-1)
