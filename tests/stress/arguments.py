"""The whole, unsharded arguments of a case, by name. They follow from the case alone."""

import math
import random

import torch

import shardloss as sl
from tests.patching.calls import CALLS
from tests.support.placing import STUDENT, TEACHER

DIVERGENCES = ("forward_kl", "reverse_kl", "jsd")
_CAPS = ("softcap", "teacher_softcap")


def arguments(case):
    torch.manual_seed(case.seed)
    if case.form:
        call = CALLS[case.form](*case.tokens, case.classes) | {"reduction": case.reduction}
        return {key: _converted(value, case.dtype) for key, value in call.items()}
    return _sequences(case) if case.loss == "reduce_sequences" else _Softmax(case).call


def _sequences(case):
    """Its positions stand where a softmax has classes."""
    shape = (*case.tokens, case.classes)
    values = torch.randn(shape).to(case.dtype)
    call = {"input": values, "reduction": "mean" if case.reduction == "mean" else "sum"}
    if case.has("token_weight", "mask"):
        mask = torch.rand(shape) < 0.6
        weights = ((torch.rand(shape) + 0.01) * mask).requires_grad_(case.has("learned"))
        call["token_weight"] = mask if case.has("mask") else weights
        values.masked_fill_(~mask, math.nan)
    if case.has("packed"):
        dtype = torch.int32 if case.has("int32") else torch.int64
        call |= {"sequence_ids": torch.randint(-1, 3, shape, dtype=dtype), "sequences": 4}
    values.requires_grad_()
    return call


def _converted(value, dtype):
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.detach().to(dtype).requires_grad_(value.requires_grad)
    return value


class _Softmax:
    """Whatever the loss must not read, which is ignored tokens and padding, holds NaN."""

    def __init__(self, case):
        self.case, self.call, self.random = case, {}, random.Random(case.seed)
        self.floats = torch.promote_types(case.dtype, torch.float32)
        self.size = case.classes
        self.columns = self.size + (self.random.choice([1, 3, 40]) if case.has("padding") else 0)
        if case.has("padding"):
            self.call["vocab"] = sl.Vocab(self.size)
        # A run of classes, so that whole shards and tiles are -inf. One class always stays.
        self.allowed = torch.ones(self.size, dtype=torch.bool)
        if case.values == "minus_infinity":
            self.allowed[: self.random.randrange(self.size)] = False
            self.allowed = self.allowed.roll(self.random.choice([0, self.size // 2, -1]))
        # Smoothing makes such a loss infinite, and then only the logits have a finite gradient.
        infinite = case.values == "minus_infinity" and case.has("label_smoothing")
        self.learned = case.has("learned") and not infinite and not case.has("global_mean")
        self.scored = torch.ones(case.tokens, dtype=torch.bool)
        self.favourite = self._classes(case.tokens)
        self._add_targets()
        self._add_support()
        self._add_reduction()
        self._add_transform()
        self._add_logits(STUDENT, case.fused, case.dtype)
        self._add_teacher()
        if case.fused:
            self.call["input"].requires_grad_(not case.has("frozen_input"))
            self.call["linear_weight"].requires_grad_(not case.has("frozen_weight", "frozen_head"))
            if case.has("frozen_head") and "linear_bias" in self.call:
                self.call["linear_bias"].requires_grad_(False)
        if case.loss == "top_k":
            self.call["k"] = min(self.random.choice([1, 2, 5, 40]), self.size)
        if case.loss == "token_loss":
            shape = [self.random.choice([size, size, 1]) for size in case.tokens]
            advantage = torch.randn(shape, dtype=self.floats)
            advantage = self._unread(advantage) if advantage.shape == case.tokens else advantage
            self.call["advantage"] = advantage.requires_grad_(self.learned)
            self.call["bonus"] = torch.tensor(0.25, dtype=self.floats, requires_grad=self.learned)

    def _classes(self, shape):
        allowed = self.allowed.nonzero()[:, 0]
        return allowed[torch.randint(len(allowed), shape)]

    def _some(self, shape):
        return torch.rand(shape) < self.random.choice([0.3, 0.3, 0.3, 0.8, 1.0])

    def _unread(self, tensor):
        scored = self.scored.reshape(self.scored.shape + (1,) * (tensor.dim() - self.scored.dim()))
        return tensor if self.case.values == "same_rows" else tensor.where(scored, math.nan)

    def _padded(self, tensor, dim=-1):
        shape = list(tensor.shape)
        shape[dim] = self.columns - self.size
        return torch.cat([tensor, tensor.new_full(shape, math.nan)], dim)

    def _add_targets(self):
        case, call = self.case, self.call
        if case.loss in (*DIVERGENCES, "top_teacher", "top_k"):
            return
        if case.has("no_target", "probabilities"):
            return
        picks = (self.random.choice([1, 2, 5]),) if case.has("picks") else ()
        target = self._classes((*case.tokens, *picks)) if picks else self.favourite.clone()
        ignore_index = -100
        if case.has("ignore_index"):
            call["ignore_index"] = ignore_index = self.random.choice([0, -1, self.size])
        if case.has("ignored", "ignore_index"):
            target = target.masked_fill(self._some(target.shape), ignore_index)
        # Otherwise an ignored token still has its other statistics.
        if case.loss != "token_stats" or case.has("skip_ignored"):
            used = target != ignore_index
            self.scored = used.any(-1) if picks else used
        call["target"] = target.int() if case.has("int32") else target

    def _add_support(self):
        case, call = self.case, self.call
        if not case.has("support"):
            return
        ids = self._classes((*case.tokens, self.random.choice([1, 2, 6, 40])))
        support = ids.masked_fill(self._some(ids.shape), -1)
        if "target" in call:  # beside a target, a class may be banned
            scored = call["target"] != call.get("ignore_index", -100)
            support[..., 0] = torch.randint(self.size, case.tokens).where(scored, support[..., 0])
        elif case.loss == "token_loss":  # an empty set would make the loss infinite
            support[..., 0] = ids[..., 0]
        call["support"] = support.int() if case.has("int32") else support

    def _add_reduction(self):
        case, call = self.case, self.call
        if case.loss not in ("token_stats", "top_k"):
            call["reduction"] = case.reduction
        if case.has("token_weight", "mask"):
            mask = ~self._some(case.tokens)
            weights = (torch.rand(case.tokens, dtype=self.floats) + 0.01) * mask
            call["token_weight"] = (
                mask if case.has("mask") else weights.requires_grad_(self.learned)
            )
            self.scored = self.scored & mask
        if case.has("weight"):
            dtype = case.dtype if case.loss.startswith("F.") else self.floats
            call["weight"] = (torch.rand(self.size) + 0.2).to(dtype)
        if case.has("normalizer") and case.reduction == "mean":
            tensor = torch.tensor(2.5, dtype=self.floats, requires_grad=self.learned)
            call["normalizer"] = self.random.choice([7.5, torch.tensor(7), tensor])
        if case.has("probabilities"):
            probs = torch.randn(*case.tokens, self.size).masked_fill(~self.allowed, -math.inf)
            probs = self._unread(probs.softmax(-1) * self.random.choice([1, 1, 0.5]))
            probs = self._padded(probs).movedim(-1, case.class_dim).contiguous()
            dtype = self.random.choice([case.dtype, self.floats])
            dtype = case.dtype if case.loss.startswith("F.") else dtype
            call["target"] = probs.to(dtype).requires_grad_(self.learned)

    def _add_transform(self):
        case, call, choice = self.case, self.call, self.random.choice
        values = {
            "label_smoothing": choice([0.1, 0.1, 1.0]),
            "softcap": choice([4.0, 30.0]),
            "teacher_softcap": 6.0,
            "z_loss": 0.01,
        }
        call |= {key: value for key, value in values.items() if case.has(key)}
        if case.values == "minus_infinity" and case.loss in DIVERGENCES[:2]:
            # A cap on one side would give only it the banned classes, and make the KL infinite.
            call |= {key: values[key] for key in _CAPS if case.has(*_CAPS)}
        learned = self.learned and not case.has("entropy")
        learned = learned and case.loss not in (*DIVERGENCES, "top_teacher")
        if case.has("token_temperature"):
            temperature = self._unread(torch.rand(case.tokens, dtype=self.floats) + 0.5)
            call["temperature"] = temperature.requires_grad_(learned)
        elif case.has("temperature"):
            number = choice([0.7, 0.05, 4.0])
            tensor = torch.tensor(number, dtype=self.floats, requires_grad=learned)
            call["temperature"] = tensor if learned else choice([number, tensor])

    def _values(self, shape):
        """Normal numbers, which are each row's logits or features."""
        values = torch.randn(shape, dtype=torch.float64)
        if self.case.values == "same_rows" and len(shape) > 1:
            return values[:1].expand(shape).clone()
        return values.round() if self.case.values == "ties" else values

    def _add_logits(self, names, fused, dtype):
        case, kind = self.case, self.case.values
        offset = self.random.choice([1e4, -1e4, 300.0]) if kind == "offset" else 0
        offset *= 1 if dtype == torch.float16 or case.autocast else 100
        spread = {"wide": 60, "ties": 1}.get(kind, 3)
        if not fused:
            logits = spread * self._values((*case.tokens, self.size)) + offset
            if kind == "confident":
                logits.scatter_(-1, self.favourite.unsqueeze(-1), self.random.choice([20.0, 110.0]))
            logits = self._padded(self._unread(logits.masked_fill(~self.allowed, -math.inf)))
            tensors = [logits.movedim(-1, case.class_dim).contiguous()]
        else:
            features = self.random.choice([1, 2, 5, 8, 17] * 3 + [0])
            weight = torch.randn(self.size, features, dtype=torch.float64)
            hidden = self._values((*case.tokens, features)) * spread / 2
            hidden = 4 * weight[self.favourite] if kind == "confident" else hidden
            tensors = [self._unread(hidden), self._padded(weight, 0)]
            if case.has("bias") or kind in ("offset", "minus_infinity"):
                bias = self._values((self.size,)) + offset
                tensors.append(self._padded(bias.masked_fill(~self.allowed, -math.inf)))
            if case.autocast:
                tensors = [tensor.bfloat16() for tensor in tensors]  # so that it rounds nothing
        for name, tensor in zip(names, tensors, strict=False):
            self.call[name] = tensor.to(self.floats).to(dtype).requires_grad_()

    def _add_teacher(self):
        case, call = self.case, self.call
        if case.loss in DIVERGENCES:
            others = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
            dtype = self.random.choice(others) if case.has("teacher_dtype") else case.dtype
            dtype = case.dtype if case.autocast else dtype
            if case.has("close_teacher") and not case.autocast:  # as when training starts
                pairs = zip(STUDENT, TEACHER, strict=True)
                call |= {to: call[key].detach() * 0.99 for key, to in pairs if key in call}
            else:
                self._add_logits(TEACHER, case.has("fused_teacher"), dtype)
            beta = self.random.choice([0.5, 0.1, 0.99])
            call["beta"] = beta if case.loss == "jsd" else 0.5
        elif case.loss == "top_teacher":
            k = min(self.random.choice([1, 2, 5]), int(self.allowed.sum()))
            order = torch.rand(*case.tokens, self.size).masked_fill(~self.allowed, -1)
            logprobs = torch.randn(*case.tokens, k, dtype=self.floats).mul(2).log_softmax(-1) - 0.2
            unused = torch.rand(logprobs.shape) < self.random.choice([0, 0.4])
            indices = order.topk(k).indices.masked_fill(unused, -7)
            call["top_indices"] = indices.int() if self.random.random() < 0.3 else indices
            call["top_logprobs"] = self._unread(logprobs.masked_fill(unused, -math.inf))
