"""Bad input that only some ranks can see.

A rank that raised at once would leave its peers waiting in a collective. So it notes the fault in
a small record, goes on with harmless values, and sends the record inside the collectives that the
call makes anyway. Every rank that receives it raises at the end.

`shardloss.kernels.token_contract` gives a record's format. Records may be summed.
"""

import dataclasses

import torch
from torch import Tensor

from shardloss import _private
from shardloss._checks import LARGEST, SMALLEST
from shardloss._ops import define
from shardloss.kernels.token_contract import RECORD_SIZE, SHARD_FAULTS, Consistency
from shardloss.kernels.torch_tokens import note

_ONE_PLAN = (
    "use the same workspace_bytes, skip_ignored, dtypes, autocast and torch.compile on all of "
    "them, and learn probability targets on all or none"
)
_MESSAGES = {
    "argument": "another rank got an argument of the wrong shape, dtype, device or value, or its "
    "fn raised; see its error",
    "elsewhere": "another rank got a bad target or argument; see its error",
    "target": "target {seen} is out of range for {expected} classes; "
    "targets are global class indices or ignore_index",
    "bad_temperature": "temperature must be positive and finite for every scored token: "
    f"at least {SMALLEST} and at most {LARGEST}, got {{seen}}",
    "tiling": "the vocab shards do not tile the vocabulary: one starts at class {seen}, but those "
    "before it end at {expected}; give each rank's first class as Vocab(start=...)",
    "coverage": "the vocab shards do not tile the vocabulary: they hold {seen} of its {expected} "
    "classes; check Vocab(size, start=...) against the shards' widths",
    "size": "ranks disagree on the vocab size: {seen} and {expected}; pass the same Vocab size "
    "everywhere, and give shape= to DTensor.from_local for uneven shards",
    "count": "this loss's tokens count for {seen}, which matches no micro-batch of its GlobalMean; "
    "give both the same targets, shifted alike, and the same weight and token_weight",
    "step_count": "the losses counted {seen} in all, but the GlobalMean {expected}; give both the "
    "same targets, weight and token_weight, and let value() and the optimizer follow the last "
    "loss. A transformers model takes normalizer= only after fuse_loss, and a causal one scores "
    "shift_labels(labels), as with_global_mean counts with shift=True",
    "none_counted": "this loss's tokens count for {seen}, but its GlobalMean counted none on this "
    "rank; give it the step's targets as a list, since a generator serves only once",
    "left_over": "the step's mean spans {seen} of the {expected} ranks, and the others hold other "
    "tokens; pass the wrapped model as model=, schedule= for a pipeline, group= with "
    "grad_reduction=, or local=True if no other rank counts",
    "divided": "the loss was divided by the number of micro-batches, which its mean has allowed "
    "for; remove that division, and to weigh a term, multiply it",
    "multiplied": "the loss was multiplied by {seen} to undo the loop's division by as many "
    "micro-batches, but its mean does that; remove the factor, or if it is a weight, divide by its "
    "inverse",
    "other_terms": "a DeferredMean scales every gradient, but its loss was added to another term, "
    "or two of its losses scored the same tokens; use GlobalMean, or add the terms for each token "
    "and call reduce_tokens once",
    "two_means": "two DeferredMeans share these gradients, and each would scale the other's; make "
    "one for all of the step's micro-batches, or use a GlobalMean for each term",
    "changed": "gradients were clipped or changed before the DeferredMean scaled them; call "
    "scale_gradients() right after the last backward, or use GlobalMean",
    "unequal_terms": "one kind of loss gave this DeferredMean a count of {seen} and another "
    "{expected}, so no one scale suits both; use a GlobalMean for each",
    "constant": "a loss of this DeferredMean has no gradient, and may or may not be part of the "
    "step; compute a metric under no_grad, and for a batch that trains nothing use GlobalMean",
    "unscaled": "the optimizer got the gradients of a DeferredMean's plain sums; call its "
    "scale_gradients() after the last backward, and before clipping and the optimizer",
    "uncounted": "there are gradients, but this DeferredMean counted no token, so it would zero "
    "them; pass it to the loss as normalizer=, and in a pipeline give it schedule=",
    "class_weight": "weight holds {seen} where the GlobalMean's holds {expected}; "
    "pass the same to both",
    "mixing": "fn mixes tokens or is random: a token's loss or gradient was {seen} in part of the "
    "batch and {expected} in all of it; use token_stats and reduce the result yourself",
    "top_k": "TopK index {seen} is out of range for {expected} classes; "
    "indices are global, and an unused slot needs a logprob of -inf",
    "support": "support id {seen} is out of range for {expected} classes; "
    "ids are global, and -1 is padding",
    "repeat": "TopK index {seen} is repeated for one token; an unused slot needs a logprob of -inf",
    "not_logprobs": "TopK logprobs hold {seen}, but with renormalize_teacher=False they must be "
    "log-probabilities; take the log of probabilities, or the log_softmax of all logits",
    "probabilities": "TopK logprobs look like probabilities: none is negative, and no token's sum "
    "is above 1; pass their log, or if they are logits, their log_softmax",
    "expert": "chosen holds {seen}, but there are only {expected} experts; ids run from 0, and "
    "padding needs a token_weight of zero",
    "other_tokens": "other ranks hold other tokens, which this call would leave out; pass the "
    "wrapped model as model=, the data ranks as group=, or local=True if no other rank counts",
    "sequence": "sequence_ids holds {seen}, but there are only {expected} sequences; "
    "ids run from 0, and a negative one means none",
    "targets": "target differs between the ranks that share the vocab, or support does, or which "
    "tokens ignore_index and token_weight leave out; they must all hold the same tokens, with "
    "global class indices",
    "divergence": "divergence or beta differs between the ranks that share the vocab, or how a "
    "TopK is renormalised; pass the same on all of them",
    "statistics": "the ranks that share the vocab ask for different statistics or losses, or only "
    "some pass support or skip_ignored; make the same call on all of them",
    "hidden_grad": "only some ranks that share the vocab sum the gradient of hidden, and would "
    "wait for the others; use the same no_grad, hidden.requires_grad and hidden_grad on all",
    "learned_temperature": "temperature gets a gradient on only some ranks that share the vocab; "
    "use the same no_grad and temperature.requires_grad on all",
    "teacher_logprobs": "TopK logprobs differ between the ranks that share the vocab; pass the "
    "same on all of them",
    "function": "fn raises on only some of the ranks that share the vocab; see their error",
    "features": "the number of hidden features differs between the ranks that share the vocab; "
    "they must all hold the same hidden states",
    "precision": "the layer's dtype differs between the ranks that share the vocab; use the same "
    "dtypes and autocast on all of them",
    "skipped": "only some ranks that share the vocab skip ignored tokens; pass the same "
    "skip_ignored on all of them",
    "chunks": f"the ranks that share the vocab cut their tokens into different chunks; {_ONE_PLAN}",
    "hidden_sums": "the ranks that share the vocab would sum the gradient of hidden at different "
    f"times; {_ONE_PLAN}",
}
_DIFFERS = "differs between the ranks that share the vocab; pass the same on all of them"
_MESSAGES |= {kind: f"{kind} {_DIFFERS}" for kind in Consistency._fields if kind not in _MESSAGES}
KINDS = (*SHARD_FAULTS, *(kind for kind in _MESSAGES if kind not in SHARD_FAULTS))


def _raise_any(record: Tensor, gives_zero: bool, assertion: str) -> Tensor:
    if not record.is_cpu:
        _private.tensors.assert_on_device(record[0] == 0, assertion)
    elif (fields := record.tolist())[0]:
        count, kind, *values = fields
        if count > 1:  # summed, so the details are lost
            raise ValueError(_MESSAGES["elsewhere"])
        seen, expected = (int(value) if value.is_integer() else value for value in values)
        raise ValueError(_MESSAGES[KINDS[int(kind)]].format(seen=seen, expected=expected))
    return record.new_zeros(() if gives_zero else 0, dtype=torch.float32)  # 0 costs no launch


_note = define(
    "note_fault", note, lambda _, kind, bad, *rest: bad.new_empty(RECORD_SIZE, dtype=torch.float64)
)
_raise = define(
    "raise_fault", _raise_any, lambda record, zero, _: record.new_empty(() if zero else 0).float()
)


@dataclasses.dataclass
class Faults:
    """What one call knows to be wrong, and what it has yet to compare with other class shards."""

    record: Tensor | None = None
    consistency: Consistency | None = None
    # What an assert on the device says. torch allows 254 characters.
    assertion: str = (
        "shardloss: bad input on some rank: a target, class id or temperature, vocab shards that "
        "do not tile or differ in options or plan, a fn that mixes tokens, or a step's mean that "
        "counted other targets; run the step on the CPU for the details"
    )
    _own_error: Exception | None = None
    _heard: Tensor | None = None  # the record that all class shards have
    _stopped: bool = False

    def check(self, kind: str, bad: Tensor, seen: Tensor, expected: Tensor | int = 0) -> None:
        """Note a fault if `bad` is set anywhere. The values broadcast against it."""
        other, limit = (expected.detach(), 0) if isinstance(expected, Tensor) else (None, expected)
        self.record = _note(self.record, KINDS.index(kind), bad, seen.detach(), other, limit)

    def raise_later(self, error: Exception, device: torch.device) -> None:
        """Raise `error` once the other ranks have been told."""
        self._own_error = self._own_error or error
        bad = torch.ones((), dtype=torch.bool, device=device)
        self.check("argument", bad, bad)

    def to_send(self, device: torch.device) -> Tensor:
        if self.record is None:
            return torch.zeros(RECORD_SIZE, dtype=torch.float64, device=device)
        return self.record

    def receive(self, record: Tensor) -> None:
        """Take in what came back from a collective or a kernel. A fault already known stays."""
        known = self.record
        self.record = (
            record if known is None else torch.where(known.narrow(0, 0, 1) > 0, known, record)
        )

    # Between class shards

    def compare(self, **numbers: float) -> None:
        """Have their next message compare these fields of `Consistency` too."""
        known = Consistency() if self.consistency is None else self.consistency
        self.consistency = known._replace(**numbers)

    def take_consistency(self) -> Consistency | None:
        consistency, self.consistency = self.consistency, None
        return consistency

    def hear(self, record: Tensor) -> None:
        """Take in what a message says, which includes any fault that was known."""
        self.record = self._heard = record

    def all_shards_know(self) -> bool:
        """Whether a message has told them of a fault. They then send each other nothing more."""
        heard = self._heard
        if heard is None or not heard.is_cpu:
            return self._stopped
        return not (
            _private.compiler.is_traced(heard) or _private.simulation.is_simulated()
        ) and bool(heard[0] > 0)

    def stop_on_device(self) -> None:
        """The host cannot see what a device has heard, so that must assert before it sends more."""
        if self.record is None or self.record.is_cpu:
            return
        if self._own_error is None:
            _raise(self.record, False, self.assertion)
            self.record = None
        self._stopped = self._own_error is not None

    def settle(self, result: Tensor) -> Tensor:
        """Raise any fault, or return `result`. Call this after the last collective."""
        if self._own_error is not None:
            raise self._own_error
        if self.record is None:
            return result
        traced = _private.compiler.is_traced(result)
        zero = _raise(self.record, traced, self.assertion)
        # A compiler would drop the check if nothing used its output.
        return result + zero.to(result.dtype) if traced else result
