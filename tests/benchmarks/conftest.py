import pathlib
import sys

# The benchmarks are scripts that import each other by name, and their workers import the stand-ins.
sys.path.append(str(pathlib.Path(__file__).resolve().parents[2] / "benchmarks"))
sys.path.append(str(pathlib.Path(__file__).resolve().parent))
