"""Records cross an op whole, however many fields they have."""

from typing import NamedTuple

import pytest
import torch
from torch import Tensor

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


@pytest.fixture(scope="module")
def op():
    with (
        pytest.MonkeyPatch.context() as patch,
        torch.library._scoped_library("shardloss", "FRAGMENT") as library,
    ):
        patch.setattr("shardloss._ops._library", library)
        yield define("trial", _body, _body)


@pytest.mark.parametrize("compiled", [False, True])
def test_either_record_beside_a_wide_one(op, compiled):
    def both(x):
        wide = Wide(*[x * i if i % 3 == 0 else None for i in range(100)])
        first = op(Scaled(x, 0.5, torch.float64), wide, negate=True)
        return first, op(Repeated(x, 2, ("a b", "")), wide=wide, negate=False)

    run = torch.compile(both, backend="aot_eager", fullgraph=True) if compiled else both
    x = torch.arange(3.0)
    expected = Found(x.double() / 2, None, -99 * x), Found(None, x.repeat(4), 99 * x)
    torch.testing.assert_close(run(x), expected)


def test_another_kind_of_argument_is_named(op):
    with pytest.raises(TypeError, match="an op cannot take a dict"):
        op({}, None, negate=True)
