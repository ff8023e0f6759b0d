"""Pickles name the modules of their classes. This keeps the names of earlier releases valid."""

import importlib
import sys

_MOVED = {
    "integrations.deferred": "fusion",
    "integrations.deferred.forward": "fusion.forward",
    "losses.counting": "means.counting",
    "losses.deferred_mean": "means.deferred_mean",
    "losses.global_mean": "means.global_mean",
    "losses.step_mean": "means.step_mean",
    "softmax.linear_logits": "linear.logits",
}

for _old, _new in _MOVED.items():
    sys.modules[f"shardloss.{_old}"] = importlib.import_module(f"shardloss.{_new}")
