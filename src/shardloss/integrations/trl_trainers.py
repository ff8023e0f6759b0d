"""Exact steps and evaluations for TRL's SFT, DPO, GKD and distillation trainers."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
import transformers
import trl
from torch import Tensor, nn
from trl.experimental.gkd import GKDTrainer

from shardloss.fusion.forward import is_fused, set_plan
from shardloss.integrations.transformers import Trainer, fuse_loss
from shardloss.integrations.transformers.evaluation import evaluate
from shardloss.integrations.transformers.repeats import Batch, RealPart
from shardloss.integrations.transformers.scoring import Scoring, splits_sequences
from shardloss.integrations.transformers.step import ExactSteps
from shardloss.integrations.transformers.swapping import swapped
from shardloss.integrations.transformers.task import Task
from shardloss.integrations.transformers.watching import Watching

Method = Callable[..., object]
MOST_PADDING = 1024  # rows; a head that is wider still has another vocabulary
_KNOWN = (trl.SFTTrainer, trl.DPOTrainer, trl.DistillationTrainer, GKDTrainer)
_stock: dict[tuple[type, str], Method | None] = {}  # None for a method that was inherited


def install() -> None:
    if _stock:
        return
    for cls in (trl.SFTTrainer, trl.DPOTrainer):
        _wrap(cls, "train", _train)
    for cls in (trl.SFTTrainer, trl.DPOTrainer, trl.DistillationTrainer):
        _wrap(cls, "evaluation_loop", _evaluation_loop)
    for cls in (trl.DistillationTrainer, GKDTrainer):
        _wrap(cls, "__init__", _allowing_a_padded_teacher)
    _wrap(trl.SFTTrainer, "compute_loss", _sft_loss)
    _wrap(GKDTrainer, "compute_loss", _gkd_loss)


def remove() -> None:
    for (cls, name), method in _stock.items():
        delattr(cls, name) if method is None else setattr(cls, name, method)
    _stock.clear()


def _wrap(cls: type, name: str, around: Method) -> None:
    """`around` gets the trainer, its bound method as it was, and the arguments."""
    own = _stock[cls, name] = vars(cls).get(name)

    @functools.wraps(getattr(cls, name))
    def method(self: object, *args: object, **kwargs: object) -> object:
        stock = getattr(super(cls, self), name) if own is None else own.__get__(self)  # type: ignore[arg-type]
        return around(self, stock, *args, **kwargs)

    setattr(cls, name, method)


def _train(trainer: transformers.Trainer, stock: Method, *args: object, **kwargs: object) -> object:
    with _fused(trainer), contextlib.ExitStack() as stack:
        if (scoring := _scoring_of(trainer)) is not None:
            stack.enter_context(swapped(trainer, **ExactSteps(trainer, scoring).methods))
        return stock(*args, **kwargs)


def _evaluation_loop(
    trainer: transformers.Trainer, stock: Method, *args: object, **kwargs: object
) -> object:
    scoring = _scoring_of(trainer)
    with _fused(trainer):
        return (
            stock(*args, **kwargs) if scoring is None else evaluate(scoring, stock, *args, **kwargs)
        )


def _scoring_of(trainer: transformers.Trainer) -> Scoring | None:
    """None where the steps are another's: our Trainer's, or those of a further trainer of TRL's."""
    owners = [cls for cls in type(trainer).__mro__ if "compute_loss" in vars(cls)]
    is_further = any(cls.__module__.startswith("trl.") and cls not in _KNOWN for cls in owners)
    if is_further or isinstance(trainer, Trainer) or splits_sequences(trainer):
        return None
    return (_Preferences if isinstance(trainer, trl.DPOTrainer) else _Tokens)(trainer)


class _Tokens(Scoring):
    @contextlib.contextmanager
    def around(
        self, part: RealPart, watching: Watching, model: nn.Module, without_gradients: bool
    ) -> Iterator[None]:
        given = swapped(self.trainer, shardloss_scoring=self)
        with given, super().around(part, watching, model, without_gradients):
            yield


def _sft_loss(
    trainer: trl.SFTTrainer,
    stock: Callable[..., Tensor],
    model: nn.Module,
    inputs: Batch,
    return_outputs: bool = False,
    num_items_in_batch: object = None,
) -> object:
    """With no count, TRL gives a mean, which the step then weighs with all that is added to it."""
    scoring: Scoring | None = vars(trainer).get("shardloss_scoring")
    if scoring is None:
        return stock(model, inputs, return_outputs, num_items_in_batch)
    function = trainer.compute_loss_func

    def with_the_count(outputs: object, labels: object, **_: object) -> Tensor:
        loss = function(outputs, labels, num_items_in_batch=num_items_in_batch)
        return scoring.for_all_ranks(loss, inputs, num_items_in_batch)

    with swapped(trainer, compute_loss_func=function and with_the_count):
        result = stock(model, inputs, return_outputs, None)
    loss = scoring.noted(result[0] if return_outputs else result, inputs)
    return (loss, result[1]) if return_outputs else loss


class _Preferences(Scoring):
    """DPO is a mean over pairs, but for its "sft" term, which is one over the chosen tokens."""

    _tokens_a_pair = 1.0  # in the whole step

    def begin_step(self, parts: Iterable[RealPart]) -> None:
        if "sft" in self.trainer.loss_types:
            sums = torch.zeros(2, dtype=torch.float64, device=self.trainer.args.device)
            for part in parts:
                sums += sums.new_tensor(_chosen(part.batch)) * (not part.is_filler)
            tokens, pairs = self.trainer.accelerator.reduce(sums, "sum").tolist()
            self._tokens_a_pair = max(tokens, 1) / max(pairs, 1)

    @contextlib.contextmanager
    def around(
        self, part: RealPart, watching: Watching, model: nn.Module, without_gradients: bool
    ) -> Iterator[None]:
        weights = list(self.trainer.loss_weights)
        for i, name in enumerate(self.trainer.loss_types):
            if name == "sft":
                tokens, pairs = _chosen(part.batch)
                weights[i] *= max(tokens, 1) / pairs / self._tokens_a_pair
        given = swapped(self.trainer, loss_weights=weights)
        with given, super().around(part, watching, model, without_gradients):
            yield


def _chosen(batch: Batch) -> tuple[int, int]:
    """Its scored tokens and its rows. The chosen rows come first, and then the rejected."""
    mask = torch.as_tensor(batch["completion_mask"]).chunk(2)[0][:, 1:]
    return int(mask.count_nonzero()), len(mask)


# Distillation


def _inner(trainer: transformers.Trainer, model: nn.Module) -> nn.Module:
    return Task(trainer.accelerator.unwrap_model(model, keep_torch_compile=False), None).model  # type: ignore[no-any-return]


@contextlib.contextmanager
def _fused(trainer: transformers.Trainer) -> Iterator[None]:
    """GKD asks both its models for their logits."""
    with contextlib.ExitStack() as stack:
        for model in (
            (trainer.model, trainer.teacher_model) if isinstance(trainer, GKDTrainer) else ()
        ):
            if not is_fused(inner := _inner(trainer, model)):
                stack.callback(set_plan, fuse_loss(inner), None)
        yield


class _Answered:
    """A model whose forward is already under way."""

    def __init__(self, inputs: Mapping[str, object], outputs: object) -> None:
        self._inputs, self._outputs = inputs, outputs

    def eval(self) -> None:
        pass

    def __call__(self, **inputs: object) -> object:
        if inputs.keys() != self._inputs.keys() or any(
            x is not self._inputs[k] for k, x in inputs.items()
        ):
            raise RuntimeError(
                f"trl's hook has changed: GKDTrainer gives its models {sorted(inputs)}, and "
                f"shardloss has given them {sorted(self._inputs)}; call unpatch()"
            )
        return self._outputs


def _gkd_loss(
    trainer: GKDTrainer,
    stock: Method,
    model: nn.Module,
    inputs: Batch,
    return_outputs: bool = False,
    num_items_in_batch: object = None,
) -> object:
    """TRL's own method, run inside both forwards. It gives a mean, which the step then weighs."""
    teacher, with_gradients = trainer.teacher_model.eval(), torch.is_grad_enabled()
    count = num_items_in_batch if splits_sequences(trainer) else None
    if return_outputs or not all(is_fused(_inner(trainer, x)) for x in (model, teacher)):
        return stock(model, inputs, return_outputs, count)
    given = {key: inputs[key] for key in ("input_ids", "attention_mask")}

    def with_both(student: object, teachers: object) -> dict[str, object]:
        answered = swapped(trainer, teacher_model=_Answered(given, teachers))
        with answered, torch.set_grad_enabled(with_gradients):
            return {"loss": stock(_Answered(given, student), inputs, False, count)}

    def with_student(student: object) -> object:
        with torch.no_grad():
            return teacher(**given, loss_fn=functools.partial(with_both, student))

    return model(**given, loss_fn=with_student)["loss"]


class _Width(int):
    """A student's `vocab_size`, which TRL compares with its teacher's."""

    def __ne__(self, other: object) -> bool:
        return not (isinstance(other, int) and 0 <= other - self <= MOST_PADDING)


class _Widening(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._stack = stack

    def on_init_end(self, *args: object, model: transformers.PreTrainedModel, **_: object) -> None:
        config = model.config.get_text_config()
        self._stack.enter_context(swapped(config, vocab_size=_Width(config.vocab_size)))


def _allowing_a_padded_teacher(
    trainer: transformers.Trainer, stock: Method, *args: object, **kwargs: object
) -> None:
    """Both models may be mere names until the base has loaded the student, and calls back."""
    call = inspect.signature(stock).bind(*args, **kwargs)
    with contextlib.ExitStack() as stack:
        call.arguments["callbacks"] = [*(call.arguments.get("callbacks") or ()), _Widening(stack)]
        stock(*call.args, **call.kwargs)
    trainer.remove_callback(_Widening)
