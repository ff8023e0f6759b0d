"""Where a step's gradients lie once its last backward has run."""

from collections.abc import Iterable, Sequence

from torch import Tensor, nn

from shardloss import _private
from shardloss.means.wrappers import reductions_in

_OUT_OF_REACH = (
    "DeepSpeed's ZeRO keeps these gradients where they cannot be scaled; pass model=engine, and "
    "with an offloaded optimizer or Muon use GlobalMean(targets, model=engine)"
)


def are_reachable(modules: Sequence[nn.Module]) -> bool:
    return all(reduction.reachable for reduction in reductions_in(modules))


def check_reachable(modules: Sequence[nn.Module]) -> None:
    if not are_reachable(modules):
        raise ValueError(_OUT_OF_REACH)


def gradients_of(
    modules: Sequence[nn.Module], parameters: Iterable[Tensor] | None = None
) -> tuple[list[Tensor], bool]:
    """Those of `parameters`, by default the modules', each once. Also whether any trains."""
    for reduction in reductions_in(modules):
        if reduction.unfinished:
            raise RuntimeError(f"gradients are being reduced; call {reduction.unfinished} first")
        reduction.reshard()
        if reduction.kept_gradients is not None:
            return reduction.kept_gradients(), True
    if parameters is None:
        parameters = [parameter for module in modules for parameter in module.parameters()]
    distinct = dict.fromkeys(parameters)  # a tied weight is scaled once
    if any(hasattr(x, name) for x in distinct for name in _private.deepspeed.ZERO_MARKS):
        raise ValueError(_OUT_OF_REACH)
    names = ("grad", "main_grad", "decoupled_grad")  # Megatron's wrappers move them to the last two
    found = [getattr(each, name, None) for each in distinct for name in names]
    return [x for x in found if x is not None], any(x.requires_grad and x.numel() for x in distinct)
