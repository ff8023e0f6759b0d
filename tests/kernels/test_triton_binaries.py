"""The kernels compile for each GPU, and the code is what the memory system wants."""

import importlib.metadata
import json
import os
import pathlib
import re
import subprocess
import sys

import pytest

triton = pytest.importorskip("triton")

TARGETS = ["sm_80", "sm_90", "sm_100", "gfx942"]
SUMMING = {"segment_stats", "segment_terms"}
WRITING = {"segment_grad", "student_grad"}
TILED = {"tile_stats", "matmul_stats", "tile_grad"}
SMALL = {"merge_stats", "merge_terms", "target_grad", "check_targets", "write_factors"}
SMALL |= {"add_losses", "pack_message", "check_headers", "normalize_rows", "normalize_pair"}
SMALL |= {"add_terms", "add_parts", "find_faults", "choose_largest"}
NARROW = {"narrow_stats", "narrow_grad", "narrow_terms", "narrow_student_grad"}
SPARSE = {"multiply_rows", "add_rows"}
KERNELS = SUMMING | WRITING | TILED | SPARSE | SMALL | NARROW
MATRIX_UNIT = {"sm_80": r"mma\.sync", "sm_90": "wgmma", "sm_100": "tcgen05", "gfx942": "v_mfma"}
# 16 bytes a thread: a load, a load that runs ahead through shared memory, and a store.
WIDE = {
    "nvidia": (
        r"ld\.global\.v4\.b32",
        r"cp\.async\.cg\.shared\.global.*0x10",
        r"st\.global\.v4\.b32",
    ),
    "amd": (r"_load_dwordx4", r"_load_dwordx4", r"_store_dwordx4"),
}


def python(*arguments):
    """In a process of its own, because this one may have Triton's interpreter switched on."""
    subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=pathlib.Path(__file__).parents[2],
        check=True,
    )


def build(folder, *arguments):
    python("-m", "tests.gpu.ahead_of_time", folder, *arguments)
    binaries = json.loads((folder / "binaries.json").read_text())
    return [each | {"code": pathlib.Path(each["stem"] + ".s").read_text()} for each in binaries]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A case takes fifteen seconds, so only sm_90 gets all. The slow test below does the rest."""
    return build(tmp_path_factory.mktemp("all"), "sm_90")


def check(binaries):
    assert {binary["kernel"] for binary in binaries} == KERNELS
    for binary in binaries:
        name, code = binary["stem"], binary["code"]
        load, early_load, store = WIDE["amd" if binary["target"] == "gfx942" else "nvidia"]
        if binary["kernel"] == "matmul_stats":
            assert re.search(MATRIX_UNIT[binary["target"]], code), name
            assert re.search(early_load, code), name
        # With many options at once, the matmul spills a few registers after its loop.
        if binary["kernel"] != "matmul_stats" or binary["case"] == "plain":
            assert binary["stack"] == 0, f"{name} spills"
        if binary["kernel"] in ("tile_stats", "tile_grad", *SPARSE):
            assert re.search(load, code), name
        if binary["kernel"] == "tile_grad":
            assert re.search(store, code), name
        if binary["kernel"] in SUMMING:
            assert re.search(early_load, code), name
        # Races that the interpreter hides.
        if binary["kernel"] in ("segment_grad", "tile_grad", "narrow_grad", "choose_largest"):
            assert re.search(r"bar\.sync|barrier\.sync|s_barrier", code), name
        if binary["kernel"] in WRITING:
            assert re.search(store, code), name
            constants = binary["constants"]
            if "True" in (constants.get("LOGITS_ALIGNED"), constants.get("STUDENT_ALIGNED")):
                assert re.search(load, code), name


def test_wide_accesses_and_no_spills_on_sm_90(built):
    check(built)


@pytest.mark.parametrize(
    "target", ["gfx942", *(pytest.param(x, marks=pytest.mark.slow) for x in ("sm_80", "sm_100"))]
)
def test_wide_accesses_and_no_spills_on_other_targets(tmp_path, target, request):
    if target == "gfx942" and importlib.metadata.version("triton").startswith("3.6"):
        reason = "Triton 3.6 compiles the gradient for AMD without 16-byte loads"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
    check(build(tmp_path, target, "--case=plain"))


def test_every_option_is_compiled_both_ways(built):
    fixed = {"SEGMENTS", "SHARDS"}  # sizes
    for kernel in KERNELS:
        variants = [binary["constants"] for binary in built if binary["kernel"] == kernel]
        for option in {name for variant in variants for name in variant} - fixed:
            if (kernel, option) == ("matmul_stats", "probs"):  # it is never given any
                continue
            # An optional argument is a constant only when it is None.
            assert len({variant.get(option, "given") for variant in variants}) == 2, (
                kernel,
                option,
            )


def test_plain_kernels_on_sm_90(built):
    plain = [binary for binary in built if binary["case"] == "plain"]
    streaming = [binary for binary in plain if binary["kernel"] in SUMMING | WRITING]
    assert {binary["kernel"] for binary in streaming} == SUMMING | WRITING
    for binary in streaming:
        assert binary["registers"] <= 48, "fewer than ten programs fit a multiprocessor"
        if binary["kernel"] in WRITING:  # the interpreter rounds by other code
            assert re.search(r"cvt\.rn\.bf16", binary["code"])


def test_other_token_and_target_counts_compile_nothing_new():
    program = """if True:
        from tests.gpu.ahead_of_time import CASES, compilations
        sizes = [(3, 3), (3, 4), (3, 5), (3, 6), (1, 16), (16, 17), (32, 32)]
        for case in CASES.values():
            once, always = compilations(case, sizes[:1]), compilations(case, sizes)
            assert once and once == always, (once, always)
    """
    python("-c", program)


def test_packing_under_a_softcap_does_not_spill(tmp_path):
    binaries = build(tmp_path, "sm_90", "--case=softcap", "--kernels", "tile_stats", "tile_grad")
    assert [binary["stack"] for binary in binaries] == [0, 0]


def instructions_a_logit(cubin):
    """In the loop that reads ahead. A thread takes 16 logits in each turn of it."""
    command = [triton.knobs.nvidia.cuobjdump.path, "-sass", cubin]
    code = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/ +([^;]*);", code)
    for address, text in lines:
        if jump := re.search(r"BRA 0x([0-9a-f]+)", text):
            body = [x for at, x in lines if int(jump[1], 16) <= int(at, 16) <= int(address, 16)]
            if any("LDGSTS" in x for x in body):
                return len(body) / 16
    raise AssertionError("no such loop")


@pytest.mark.skipif(not triton.__version__.startswith("3.9."), reason="counted with Triton 3.9")
@pytest.mark.parametrize(
    ("case", "kernel", "most"), [("softcap", "segment_stats", 24.5), ("jsd", "segment_terms", 40)]
)
def test_instructions_a_logit_on_sm_90(tmp_path, case, kernel, most):
    binary = build(tmp_path, "sm_90", f"--case={case}", "--kernels", kernel)[0]  # top_k's is next
    assert instructions_a_logit(binary["stem"] + ".cubin") <= most


@pytest.mark.slow
@pytest.mark.skipif(not triton.__version__.startswith("3.9."), reason="follows Triton 3.9's code")
@pytest.mark.parametrize("shape", [(16, 21, 512, 512), (2**22, 150)], ids=str)
def test_narrow_rows_take_at_most_twice_the_instructions_that_memory_allows(shape):
    program = f"""if True:
        from benchmarks.gpu_instructions import FLOOR, count
        assert 0 < sum(count({shape})) <= 2 * FLOOR
    """
    python("-c", program)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("target", TARGETS)
def test_each_option_with_each_dtype(tmp_path, target):
    check(build(tmp_path, target, "--every-option"))
