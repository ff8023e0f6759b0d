import pathlib
import sys

# The benchmarks' workers import the stand-ins by name.
sys.path.append(str(pathlib.Path(__file__).resolve().parent))
