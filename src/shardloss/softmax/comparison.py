"""The divergence between a student's and a teacher's class shard, and its gradient.

Both normalisers must be known before the two can be compared, so there are two exchanges: the
statistics of both, then the divergence's terms. `beta` is as in `shardloss.kernels.contract`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardloss.kernels import ops
from shardloss.kernels.contract import compute_dtype
from shardloss.sharding.classes import ClassShard
from shardloss.softmax import statistics
from shardloss.softmax.statistics import Query


class Comparison(NamedTuple):
    query: Query  # the student's; it has no targets
    teacher_softcap: float | None
    beta: float
    classes: ClassShard
    backend: str

    def measure(self, student: Tensor, teacher: Tensor) -> Tensor:
        """``[..., 6]``: the student's and the teacher's norms, then the divergence's two terms."""
        query, classes = self.query, self.classes
        teacher = _as_precise_as(student, teacher)
        queries = ((student, query), (teacher, query._replace(softcap=self.teacher_softcap)))
        dtype = torch.promote_types(student.dtype, torch.float32)
        sums = [statistics.read_shard(x, q, classes, self.backend) for x, q in queries]
        if classes.axes:
            sums = statistics.merge_shards(sums, query, classes)
        norms = [x.to(dtype) for side in sums for x in (side.peak, side.rest.log1p())]
        stacked = torch.stack(norms, -1)
        pair = self._pair(student.detach(), teacher)
        terms = ops.divergence_terms(*pair, stacked, query.scored, self.beta, self.backend)
        if classes.axes:
            terms = statistics.add_shards(classes.exchange([terms], query.targets)[0])
        return torch.cat([stacked, terms], -1)

    def losses(self, measured: Tensor) -> Tensor:
        of_teacher, of_student = measured.select(-1, 4), measured.select(-1, 5)
        if self.beta in (0, 1):
            return (of_student if self.beta else of_teacher).clone()
        return self.beta * of_teacher + (1 - self.beta) * of_student

    def gradient(
        self, student: Tensor, teacher: Tensor, measured: Tensor, upstream: Tensor, out: Any = None
    ) -> Any:
        factor = upstream if self.beta in (0, 1) else upstream * (1 - self.beta)
        numbers = [measured.narrow(-1, 0, 4), factor.unsqueeze(-1), measured.narrow(-1, 5, 1)]
        rest = (*self._pair(student, teacher)[1:], torch.cat(numbers, -1), self.beta, self.backend)
        if out is None:
            return ops.divergence_grad(student.detach(), *rest)
        return ops.divergence_grad_(out, None if out is student else student, *rest)

    def _pair(self, student: Tensor, teacher: Tensor) -> tuple[Any, ...]:
        shard = self.query.logits(student, self.classes.start, self.classes.size)
        return (*shard, _as_precise_as(student, teacher), self.teacher_softcap)


def _as_precise_as(student: Tensor, teacher: Tensor) -> Tensor:
    """A teacher normalised in one precision and compared in another would not sum to one."""
    dtype = compute_dtype(student.dtype)
    return teacher if compute_dtype(teacher.dtype) == dtype else teacher.to(dtype)
