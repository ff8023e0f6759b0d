"""CUDA's graphs and clocks, so that the code that times on a card also runs without one."""

import contextlib
from unittest import mock

from benchmarks.gpu import measure, tuning
from tests.gpu import interpreter
from tests.support.traffic import Traffic

REPLAY_MILLISECONDS = 250.0


def tune(case):
    """The default's row, in which only a replay takes time, and the graph's collectives."""
    cuda, traffic, now = mock.MagicMock(), Traffic(), [0.0]

    class Event:
        def __init__(self, enable_timing):
            self.synchronize = cuda.synchronize

        def record(self):
            self.time = now[0]

        def elapsed_time(self, end):
            return end.time - self.time

    @contextlib.contextmanager
    def graph(graph, stream):
        graph.replay = lambda: now.__setitem__(0, now[0] + REPLAY_MILLISECONDS)
        with traffic:
            yield

    cuda.Event, cuda.graph = Event, graph
    cuda.memory_allocated.return_value = cuda.max_memory_allocated.return_value = 0
    torch = mock.Mock(wraps=measure.torch, cuda=cuda)
    if not measure.GPU:
        interpreter.prepare()
    with mock.patch.multiple(measure, GPU=True, torch=torch):
        row = tuning._measure(case, tuning.Candidate("default", {}, {}))
    return row | {"captured": traffic.kinds}
