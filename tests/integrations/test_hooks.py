"""What every adapter uses to check a framework's version and hooks."""

import importlib.metadata
import warnings

import pytest

from shardloss.integrations.hooks import say_if_untested


@pytest.mark.parametrize(
    ("version", "oldest", "newest", "is_tested"),
    [
        ("0.21.3", "0.16", "0.21", True),
        ("0.16.0rc1+cpu", "0.16", "0.21", True),
        ("0.9", "0.9.0", "0.9.1", True),
        ("0.22.0.dev0", "0.16", "0.21", False),
        ("0.9.0", "0.16", "0.21", False),
        ("0.9.2", "0.9.1", "0.9.1", False),
        (None, "0.16", "0.21", False),
    ],
)
def test_an_untested_version_is_named_once(monkeypatch, version, oldest, newest, is_tested):
    if version:
        monkeypatch.setattr(importlib.metadata, "version", lambda name: version)
    say_if_untested.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            say_if_untested("a-framework", oldest, newest)
    said = f"this is {version or 'an unknown version'}. Its hooks were checked by what they do"
    assert [said in str(x.message) for x in caught] == [True] * (not is_tested)
