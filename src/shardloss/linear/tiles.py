"""The logits of the chunk that a pass is working on."""

from torch import Tensor

from shardloss.kernels.statistics import Softmax
from shardloss.linear.layer import Source, Stored
from shardloss.linear.plan import Job
from shardloss.linear.projection import Projection, SavedLogits, StoredRows
from shardloss.linear.schedule import Chunk, Schedule
from shardloss.sharding.classes import Exchange
from shardloss.softmax import statistics
from shardloss.softmax.statistics import Request


class Tiles:
    """Makes the student's and the teacher's. Its attributes last until the next `load`."""

    chunk: Chunk
    request: Request  # cut to the chunk
    teacher_logits: Tensor | None

    def __init__(
        self,
        job: Job,
        schedule: Schedule,
        *,
        for_gradient: bool = False,
        saved: SavedLogits = SavedLogits(),  # noqa: B008
    ) -> None:
        def open_source(source: Source, saved: SavedLogits, masks: bool) -> Projection | StoredRows:
            if isinstance(source, Stored):
                return StoredRows(source.logits)
            return Projection(source, schedule, saved, masks)

        masks = for_gradient and (job.needs_grad.weight or job.needs_grad.adapter)
        self.student, self._whole_request = open_source(job.student, saved, masks), job.request
        teacher = job.teacher
        self._teacher = None if teacher is None else open_source(teacher, SavedLogits(), False)

    def load(self, chunk: Chunk) -> None:
        self.chunk, self.request, self.teacher_logits = chunk, chunk.of(self._whole_request), None
        self.student.load(chunk, self.request)
        if self._teacher is not None:
            self._teacher.load(chunk, self.request)
            self.teacher_logits = self._teacher.whole()

    def softmax(self, exchange: Exchange) -> Softmax:
        student, teacher, request = self.student, self.teacher_logits, self.request
        if isinstance(student, Projection) and teacher is None and not request.top:
            return statistics.from_sums(student.sums(), request, exchange)
        return statistics.read(student.whole(), teacher, request, exchange)

    def saved(self) -> SavedLogits:
        assert isinstance(self.student, Projection)
        return self.student.saved()
