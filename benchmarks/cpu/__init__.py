"""The CPU benchmark, which `scripts/benchmark` runs."""
