"""Pins the public names and signatures to the list in docs/api.md.

They are released. A line there may gain an optional argument, and nothing else may change.
"""

import importlib
import inspect
import pathlib
import pkgutil
import re

import pytest

PAGE = (pathlib.Path(__file__).parent.parent / "docs/api.md").read_text()
BLOCKS = "".join(re.findall(r"```api\n(.*?)```", PAGE, re.DOTALL))
PINNED = dict(re.findall(r"([\w.]+)(\(.*\))", BLOCKS.replace("\n    ", " ")))
FRAMEWORKS = ("transformers", "torchtitan", "trl", "verl", "megatron", "accelerate", "lightning")
MODULES = ["", "compat.", "testing.", *(f"integrations.{name}." for name in FRAMEWORKS)]


@pytest.mark.parametrize("prefix", MODULES)
def test_names(prefix):
    skip_if_absent(prefix)
    exported = importlib.import_module(f"shardloss.{prefix}".rstrip(".")).__all__
    assert set(exported) == {name.removeprefix(prefix) for name in PINNED if owner(name) == prefix}


def skip_if_absent(name):
    if "torchtitan" in name:
        pytest.importorskip("torchtitan")  # it needs Python 3.11


def owner(name):
    return name[: name.rfind(".") + 1]


@pytest.mark.parametrize("name", PINNED)
def test_signatures(name):
    skip_if_absent(name)
    parameters = inspect.signature(pkgutil.resolve_name(f"shardloss.{name}")).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    assert str(inspect.Signature(bare)).replace("'", '"') == PINNED[name]
