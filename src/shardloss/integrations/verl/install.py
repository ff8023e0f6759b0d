"""Puts our functions in the place of verl's."""

import contextvars
import functools
import os
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

from torch import nn

from shardloss.integrations.hooks import Hooks, StandIn
from shardloss.integrations.verl import forward, functions, mcore, trials
from shardloss.integrations.verl.forward import VERL

# verl imports the modules in this list. It would swallow the errors of an entry point.
_VARIABLE, _PLUGIN = "VERL_USE_EXTERNAL_MODULES", "shardloss.integrations.verl_plugin"


def patch() -> None:
    """Make verl's fused kernels, whichever backend is configured, run on shardloss.

    It holds for the models that are built later, in this process and those that it starts, such as
    the workers of a local Ray. On a Ray cluster that is already running, name
    `shardloss.integrations.verl_plugin` in the workers' ``VERL_USE_EXTERNAL_MODULES``. Calling it
    again does nothing. If one of verl's hooks has changed, this or its first use raises
    `RuntimeError`.
    """
    _HOOKS.install()
    try:
        _MEGATRON_HOOKS.install_with(_MEGATRON)
    except RuntimeError:
        unpatch()
        raise
    _list_plugin(True)


def unpatch() -> None:
    """Give verl its own functions back. Models that were fused meanwhile stay so."""
    _HOOKS.remove()
    _MEGATRON_HOOKS.remove()
    _list_plugin(False)


def _list_plugin(listed: bool) -> None:
    others = [
        name for name in os.environ.pop(_VARIABLE, "").split(",") if name not in ("", _PLUGIN)
    ]
    if names := others + [_PLUGIN] * listed:
        os.environ[_VARIABLE] = ",".join(names)


def _once_if_untested(trial: Callable[[], object]) -> Callable[[], None]:
    """For a hook's first call. Earlier, a worker has no device, or verl silences its warnings."""

    @functools.cache
    def check() -> None:
        if not VERL.is_tested():
            with _HOOKS.lifted():
                contextvars.Context().run(trial)  # in which no model is running
            VERL.say_if_untested()

    return check


def _function(ours: Callable[..., Any], stock: Any) -> Callable[..., Any]:
    stand_in = StandIn(VERL, stock, ours)
    check = _once_if_untested(lambda: stand_in.check(trials.arguments(), trials.TOLERANCE))

    def function(*args: object, **kwargs: object) -> Any:
        check()
        return stand_in(*args, **kwargs)

    return function


def _patch_forward(stock: Callable[..., object]) -> Callable[..., object]:
    check = _once_if_untested(functools.partial(trials.compare_forwards, stock))

    def patch_forward(
        model: nn.Module, use_fused_kernels: bool = False, fused_kernels_backend: object = None
    ) -> None:
        if use_fused_kernels:
            forward.fuse(model, check)

    return StandIn(VERL, stock, patch_forward)


def _following(stock: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(stock)
    def patch_fused_forward(model: nn.Module, *args: object, **kwargs: object) -> object:
        mcore.follow(model)
        return stock(model, *args, **kwargs)

    return patch_fused_forward


def _refuse(*args: Any) -> NoReturn:
    raise RuntimeError(
        "verl's own LinearCrossEntropy was called although shardloss has patched verl; call "
        "verl.utils.kernel.linear_cross_entropy.linear_cross_entropy, or unpatch() first"
    )


def _with_warnings(stock: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock)
    def configure(self: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        if self.model_type == "language_model" and (problem := _problem_with(self)):
            warnings.warn(problem, stacklevel=2)

    return configure


def _problem_with(worker: Any) -> str | None:
    engine, model = worker.engine_config, worker.model_config
    strategy = "fsdp" if engine is None else engine.strategy  # None leaves the choice until later
    if not getattr(model, "use_fused_kernels", False):
        return "verl will not call shardloss; set model.use_fused_kernels=True"
    if strategy not in ("fsdp", "fsdp2", "fsdp_turbo", "megatron"):
        return f"verl's {strategy} engine will not call shardloss; use fsdp, fsdp2 or megatron"
    if strategy == "megatron" and not model.use_remove_padding:
        return "verl's megatron engine will not call shardloss; set model.use_remove_padding=True"
    if strategy == "megatron" and model.mtp.enable:
        return "verl's megatron engine will not call shardloss while model.mtp.enable is set"
    return None


_MODULE = "verl.utils.experimental.torch_functional:FusedLinearForPPO.forward"
_FUNCTION = "verl.utils.kernel.linear_cross_entropy:linear_cross_entropy"
_KERNEL = "verl.utils.kernel.linear_cross_entropy:LinearCrossEntropy.forward"
_MODELS, _MEGATRON = (
    "verl.models.transformers.monkey_patch",
    "verl.models.mcore.model_forward_fused",
)
_HOOKS = Hooks(
    VERL.package,
    VERL.versions,
    callers={f"{_MODELS}:apply_monkey_patch": "patch_forward_with_backends"},
    replacements={
        f"{_MODELS}:patch_forward_with_backends": _patch_forward,
        _MODULE: functools.partial(_function, functions.fused_linear_for_ppo),
        _FUNCTION: functools.partial(_function, functions.linear_cross_entropy),
        _KERNEL: lambda stock: staticmethod(_refuse),  # for references that cannot be rebound
        "verl.workers.config.engine:TrainingWorkerConfig.__init__": _with_warnings,
    },
    imported=(_FUNCTION, f"{_MODELS}:patch_forward_with_backends"),
)
# Apart, since importing Megatron in every worker would be slow and could take a GPU too early.
_MEGATRON_HOOKS = Hooks(
    VERL.package,
    VERL.versions,
    callers={f"{_MEGATRON}:fused_output_processor": "linear_cross_entropy"},
    replacements={f"{_MEGATRON}:patch_fused_forward": _following},
    imported=(f"{_MEGATRON}:patch_fused_forward",),
)
