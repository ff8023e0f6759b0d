"""Compares what the ranks found with unsharded float64 torch, element by element.

An element may be off by one step of the dtype that holds it, plus `MARGIN` times the error that
rounding gives torch's own computation of that element.
"""

import math

import torch

from tests.stress import losses
from tests.stress.arguments import arguments
from tests.stress.cases import DrawnMesh, DrawnShards
from tests.stress.rounding import Rounding
from tests.stress.running import by_name, outcome, spans
from tests.support.placing import STUDENT, TEACHER, class_dims, place

MARGIN = 8
_MOST_SAMPLES = 24
# float64 cannot hold an error of its own size, so that one is made larger and then scaled back.
_SMALLEST_ERROR = 2**-44


def is_valid(case):
    """torch refuses some of its losses in half precision or without rows."""
    try:
        if case.form:
            _in_own_dtype(case, arguments(case))
    except (RuntimeError, ValueError):
        return False
    return True


def judge(case, found):
    """`found` has the result of `run` on each rank."""
    call = arguments(case)
    found = [results for results in found if results is not None]
    reference = _Reference(case, call)
    assert all(results.keys() == found[0].keys() for results in found)
    for key in {*reference.exact, *found[0]}:
        if key not in found[0]:  # autograd may skip a gradient of zeros
            assert not reference.exact[key].any(), f"{key} is missing"
            continue
        if key not in reference.exact:
            assert key[2:] not in TEACHER, "the teacher got a gradient"
            assert not found[0][key].any(), f"{key} is not zero"
            continue
        parts = [results[key] for results in found]
        assert parts[0].dtype == _dtype(case, call, key, reference), f"{key} is {parts[0].dtype}"
        for value in _assembled(case, call, key, parts):
            reference.check(key, value)


def _dtype(case, call, key, reference):
    if key.startswith("d "):
        return call[key[2:]].dtype
    if case.loss.startswith("F."):
        return reference.own[key].dtype if case.form else case.dtype
    return torch.int64 if key == "argmax" else torch.promote_types(case.dtype, torch.float32)


def _assembled(case, call, key, parts):
    """The distinct whole values that the ranks hold."""
    if isinstance(case.sharding, DrawnShards):
        dims, columns = class_dims(call, case.class_dim)
        if key[2:] in dims:
            if case.sharding.cuts is not None:
                starts = torch.tensor([start for start, _ in spans(case, columns)])
                parts = [parts[i] for i in starts.argsort()]
            return [torch.cat(parts, dims[key[2:]])]
        if key == "d input" and case.has("partial"):
            return [torch.stack(parts).sum(0)]
    others = [part for part in parts[1:] if not torch.allclose(part, parts[0], 0, 0, True)]
    assert key.startswith("d ") or case.form or not others, f"the ranks' bits of {key} differ"
    return [parts[0], *others]


def _precision(case, call, key):
    """The coarsest dtype in which arithmetic for `key` is allowed."""
    if case.form or (case.loss.startswith("F.") and case.reduction == "sum" and key == "loss"):
        return case.dtype
    dtypes = {case.dtype, call.get("teacher_weight", call["input"]).dtype}
    allowed = [torch.float64 if dtypes == {torch.float64} else torch.float32]
    if key[2:] in STUDENT:
        # A sum that is left to DTensor, the caller or autograd happens in the tensor's own dtype.
        by_dtensor = case.fused and isinstance(case.sharding, DrawnMesh)
        by_caller = case.fused and case.sharding and case.has("partial") and key == "d input"
        by_autograd = case.has("support") and case.has("entropy")
        if by_dtensor or by_caller or by_autograd:
            allowed.append(case.dtype)
        if case.half_operands or (case.has("fuse_head") and case.autocast):  # as torch's own cast
            allowed.append(torch.bfloat16 if case.autocast else case.dtype)
    return max(allowed, key=lambda dtype: torch.finfo(dtype).eps)


def _makes_logits_twice(case):
    """Whether backward multiplies again, in tiles of another shape that may round differently."""
    learned_targets = case.has("probabilities") and case.has("learned")
    per_token = case.reduction == "none" or case.loss == "token_stats"
    return case.fused and (per_token or learned_targets or case.has("support"))


def _in_own_dtype(case, call):
    return by_name(outcome(case, losses.exact, place(call)))


class _Reference:
    def __init__(self, case, call):
        self._case, self._call = case, call
        self._clean = {
            key: value.detach()
            .double()
            .nan_to_num(1, neginf=losses.FAR_BELOW)
            .requires_grad_(value.requires_grad)
            if isinstance(value, torch.Tensor) and value.is_floating_point()
            else value
            for key, value in call.items()
        }
        self._generator = torch.Generator().manual_seed(0)
        self._samples = {}
        self.exact = self._evaluate()
        # These losses run torch's kernels on each shard, kinks and all.
        self.own = _in_own_dtype(case, call) if case.form else {}

    def _evaluate(self):
        case = self._case._replace(options=tuple(set(self._case.options) - {"twice"}))
        results = by_name(outcome(case, losses.exact, self._clean))
        if "argmax" in results and not losses.ranks_exactly(case):
            results["argmax"] = self._logits_at(results["argmax"])
        return {key: value.detach() for key, value in results.items()}

    def _logits_at(self, classes):
        logits = losses.transformed_logits(self._case, self._clean).detach()
        if self._case.loss == "top_k":
            assert classes.sort().values.diff().all(), "a class is repeated"
            return logits.gather(-1, classes)
        found = logits.gather(-1, classes.unsqueeze(-1)).squeeze(-1)
        if self._case.has("skip_ignored") and "target" in self._call:
            used = self._call["target"] != self._call.get("ignore_index", -100)
            return found.where(used.any(-1) if self._case.has("picks") else used, classes)
        return found

    def _errors(self, key, precision):
        """Samples of the error that rounding to `precision` gives torch."""
        if key in self.own:
            yield (self.own[key].detach() - self.exact[key]).abs()
        step = torch.finfo(precision).eps
        size, samples = max(step, _SMALLEST_ERROR), self._samples.setdefault(precision, [])
        for i in range(_MOST_SAMPLES):
            if i == len(samples):
                with Rounding(size, self._generator):
                    samples.append(self._evaluate())
            yield (samples[i][key] - self.exact[key]).abs() * (step / size)
        if step > torch.finfo(torch.float32).eps:
            # Half-precision errors in huge logits leave one class all the probability, and so
            # hide the errors of the others.
            yield from self._errors(key, torch.float32)
            return
        # The reference has an error too: torch's softmax adds a long row less exactly than `sum`.
        with Rounding(0, self._generator):
            stepwise = self._evaluate()
        yield (stepwise[key] - self.exact[key]).abs()
        if key[2:] in STUDENT and _makes_logits_twice(self._case):
            # A logit that moves by one step is then no longer its row's peak.
            logits = losses.transformed_logits(self._case, self._clean).detach()
            largest = logits.where(logits > losses.FAR_BELOW / 2, 0).abs().max().item()
            coldest = torch.as_tensor(self._clean.get("temperature", 1.0)).min().item()
            for _ in range(4):
                with Rounding(0, self._generator, drift=size * largest / coldest):
                    drifted = self._evaluate()
                yield (drifted[key] - self.exact[key]).abs() * (step / size)

    def check(self, key, value):
        exact = self.exact[key]
        assert value.shape == exact.shape, f"{key} has shape {value.shape}, not {exact.shape}"
        if key == "argmax":
            if losses.ranks_exactly(self._case):
                assert torch.equal(value, exact), f"argmax is {value}, not {exact}"
                return
            value = self._logits_at(value)
        precision = _precision(self._case, self._call, key)
        held, wide = (
            torch.finfo(value.dtype),
            torch.finfo(torch.promote_types(precision, torch.float32)),
        )
        # An exponential may flush to zero, and is then multiplied by numbers of any usual size.
        underflow = held.tiny * held.eps + wide.tiny / wide.eps
        allowed = exact.abs() * (held.eps + MARGIN * torch.finfo(precision).eps) + underflow
        value = value.double()
        overflows = (exact.abs() + allowed > min(held.max, 1e50)) & (
            value == exact.sign() * math.inf
        )
        error = (value - exact).abs()
        wrong = ~(
            (error <= allowed) | overflows | (value == exact) | (value.isnan() & exact.isnan())
        )
        errors, usual = self._errors(key, precision), torch.zeros_like(exact)
        while wrong.any() and (sample := next(errors, None)) is not None:
            usual = usual.fmax(sample)
            wrong &= ~(error <= allowed + MARGIN * usual)
        assert not wrong.any(), (
            f"{key} is wrong in {wrong.sum()} of {wrong.numel()} places, first at "
            f"{wrong.nonzero()[0].tolist()}: {value[wrong][0]:.9g} for {exact[wrong][0]:.9g}, "
            f"where torch's own error is {usual[wrong][0]:.3g}"
        )
