"""The kernels compile for each GPU, and the code is what the memory system wants."""

import importlib.metadata
import json
import os
import pathlib
import re
import subprocess
import sys

import pytest

pytest.importorskip("triton")

TARGETS = ["sm_80", "sm_90", "sm_100", "gfx942"]
SUMMING = {"segment_stats", "segment_terms"}
WRITING = {"segment_grad", "student_grad"}
SMALL = {"merge_stats", "merge_terms", "target_grad"}
# 16 bytes a thread: a load, a load that runs ahead through shared memory, and a store.
WIDE = {
    "nvidia": (
        r"ld\.global\.v4\.b32",
        r"cp\.async\.cg\.shared\.global.*0x10",
        r"st\.global\.v4\.b32",
    ),
    "amd": (r"_load_dwordx4", r"_load_dwordx4", r"_store_dwordx4"),
}


def build(folder, *arguments):
    """In a process of its own, because this one may have Triton's interpreter switched on."""
    subprocess.run(
        [sys.executable, "-m", "tests.gpu.ahead_of_time", folder, *arguments],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=pathlib.Path(__file__).parents[2],
        check=True,
    )
    binaries = json.loads((folder / "binaries.json").read_text())
    return [each | {"code": pathlib.Path(each["stem"] + ".s").read_text()} for each in binaries]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A case takes ten seconds, so only sm_90 gets all. The slow test below does the rest."""
    others = [target for target in TARGETS if target != "sm_90"]
    plain = build(tmp_path_factory.mktemp("plain"), *others, "--case=plain")
    return plain + build(tmp_path_factory.mktemp("all"), "sm_90")


def check(binaries):
    assert {binary["kernel"] for binary in binaries} == SUMMING | WRITING | SMALL
    for binary in binaries:
        name, code = binary["stem"], binary["code"]
        load, early_load, store = WIDE["amd" if binary["target"] == "gfx942" else "nvidia"]
        assert binary["stack"] == 0, f"{name} spills"
        if binary["kernel"] in SUMMING:
            assert re.search(early_load, code), name
        if binary["kernel"] == "segment_grad":  # a race that the interpreter could not show
            assert re.search(r"bar\.sync|barrier\.sync|s_barrier", code), name
        if binary["kernel"] in WRITING:
            assert re.search(store, code), name
            constants = binary["constants"]
            if constants.get("LOGITS_ALIGNED") or constants.get("STUDENT_ALIGNED"):
                assert re.search(load, code), name


@pytest.mark.parametrize("target", TARGETS)
def test_wide_accesses_and_no_spills(built, target, request):
    if target == "gfx942" and importlib.metadata.version("triton").startswith("3.6"):
        reason = "Triton 3.6 compiles the gradient for AMD without 16-byte loads"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
    check([binary for binary in built if binary["target"] == target])


def test_every_option_is_compiled_both_ways(built):
    for kernel in SUMMING | WRITING | SMALL:
        variants = [binary["constants"] for binary in built if binary["kernel"] == kernel]
        for option in {name for variant in variants for name in variant} - {"SEGMENTS"}:
            # An optional argument is a constant only when it is None.
            assert len({variant.get(option, "given") for variant in variants}) == 2, (
                kernel,
                option,
            )


def test_plain_kernels_on_sm_90(built):
    plain = {b["kernel"]: b for b in built if (b["target"], b["case"]) == ("sm_90", "plain")}
    for kernel in SUMMING | WRITING:
        assert plain[kernel]["registers"] <= 48, "fewer than ten programs fit a multiprocessor"
    for kernel in WRITING:  # the interpreter rounds by other code
        assert re.search(r"cvt\.rn\.bf16", plain[kernel]["code"])


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("target", TARGETS)
def test_each_option_with_each_dtype(tmp_path, target):
    check(build(tmp_path, target, "--every-option"))
