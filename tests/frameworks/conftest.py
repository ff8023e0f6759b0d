"""Tests against the real frameworks. `scripts/test-frameworks` names each file to run it."""

collect_ignore_glob = ["*"]
