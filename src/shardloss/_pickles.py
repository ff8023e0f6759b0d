"""Pickles name the modules of their classes. This keeps those of earlier releases valid."""

import importlib
import sys

from torch import Tensor

from shardloss.losses.token_stats import TokenStats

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


def _with_attributes(stats: TokenStats, attributes: dict[str, Tensor]) -> None:
    """Releases stored the last two statistics as attributes, which arrive once the tuple is made.

    A tuple cannot change, so this one gets a class that answers for the whole record.
    """
    whole = stats._replace(**attributes)
    members = {
        "__slots__": (),
        "__new__": lambda _, *fields, **named: TokenStats(*fields, **named),
        "__iter__": lambda _: iter(whole),
        "__getitem__": lambda _, index: whole[index],
        "__repr__": lambda _: repr(whole),
        "__reduce__": lambda _: (TokenStats, tuple(whole)),
        "_replace": whole._replace,
    }
    stats.__class__ = type("TokenStats", (TokenStats,), members | attributes)


setattr(TokenStats, "__setstate__", _with_attributes)  # noqa: B010
