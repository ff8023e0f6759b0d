"""Times forward plus backward in bf16 on a GPU, beside the floors and other libraries.

With --toy it runs every case at a tiny size, on the CPU if need be, to try the script itself.
"""

import argparse
import math
import pathlib
import sys
import time

sys.path.insert(0, str(pathlib.Path(__file__).resolve().parents[2] / "src"))
from benchmarks.gpu import benchmark, machine
from benchmarks.gpu.cases import select
from benchmarks.gpu.record import Record


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true")
    parser.add_argument("--only", default="", help="run the cases whose titles hold this")
    parser.add_argument("--seconds", type=float, default=math.inf, help="run no peer after this")
    parser.add_argument("--json", type=pathlib.Path, help="also write the figures here")
    arguments = parser.parse_args()
    if not (machine.GPU or arguments.toy):
        parser.error("no GPU was found; pass --toy to try the script on the CPU")
    cases = select(arguments.toy, arguments.only)
    if not cases:
        parser.error(f"no case's title holds {arguments.only!r}")
    peers_deadline = time.monotonic() + arguments.seconds
    machine.prepare_children()
    record = Record(json_path=arguments.json)
    record.put("machine", value=machine.describe())
    record.say(record.figures["machine"])
    problems = benchmark.run(record, cases, math.inf, peers_deadline)
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
