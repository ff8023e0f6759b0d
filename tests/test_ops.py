"""Records cross an op whole, however many fields they have."""

import contextlib
from typing import NamedTuple

import pytest
import torch
from torch import Tensor
from torch.testing._internal.two_tensor import TwoTensor

from shardloss._ops import define

Wide = NamedTuple("Wide", [(f"field_{i}", Tensor | None) for i in range(100)])


class Scaled(NamedTuple):
    values: Tensor
    factor: float
    dtype: torch.dtype


class Repeated(NamedTuple):
    values: Tensor
    times: int
    names: tuple[str, ...]


class Found(NamedTuple):
    scaled: Tensor | None
    repeated: Tensor | None
    last: Tensor


def _body(source: Scaled | Repeated, wide: Wide, *, negate: bool) -> Found:
    last = -wide.field_99 if negate else wide.field_99.clone()
    if isinstance(source, Scaled):
        return Found(source.values.to(source.dtype) * source.factor, None, last)
    return Found(None, source.values.repeat(source.times * len(source.names)), last)


op = define("trial", _body, _body)  # once: torch crashes if an op is removed and defined again


@pytest.mark.parametrize("how", ["eager", "in a mode", "compiled"])
def test_either_record_beside_a_wide_one(how):
    def both(x):
        wide = Wide(*[x * i if i % 3 == 0 else None for i in range(100)])
        first = op(Scaled(x, 0.5, torch.float64), wide, negate=True)
        return first, op(Repeated(x, 2, ("a b", "")), wide=wide, negate=False)

    run = torch.compile(both, backend="aot_eager", fullgraph=True) if how == "compiled" else both
    x = torch.arange(3.0)
    expected = Found(x.double() / 2, None, -99 * x), Found(None, x.repeat(4), 99 * x)
    with torch.device("cpu") if how == "in a mode" else contextlib.nullcontext():
        torch.testing.assert_close(run(x), expected)


def test_a_tensor_without_memory_of_its_own_never_reaches_the_function():
    """A kernel would read its null pointer."""
    wide = Wide(*[None] * 99, TwoTensor(torch.ones(2), torch.zeros(2)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TwoTensor, "__torch_dispatch__", classmethod(_reached))
        with pytest.raises(LookupError, match=r"shardloss\.trial"):
            op(Scaled(torch.ones(2), 0.5, torch.float64), wide, negate=True)


def _reached(cls, function, *_):
    raise LookupError(str(function))


def test_it_records_no_graph():
    x = torch.ones(2, requires_grad=True)
    assert op(Scaled(x, 0.5, torch.float64), Wide(*[x] * 100), negate=True).last.grad_fn is None


def test_another_kind_of_argument_is_named():
    with torch.device("cpu"), pytest.raises(TypeError, match="an op cannot take a dict"):
        op({}, None, negate=True)
