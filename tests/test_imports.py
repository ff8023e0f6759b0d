"""What the package and its tests can do without."""

import importlib.util
import pathlib
import subprocess
import sys

import pytest

OPTIONAL = ("spmd_types", "torchtitan", "transformers", "accelerate", "lightning", "peft", "triton")
# The files that can run nothing without one of these packages.
NEEDS = {
    "tests/benchmarks/test_check_gpu.py": {"triton"},
    "tests/benchmarks/test_gpu_counts.py": {"triton"},
    "tests/benchmarks/test_gpu_host.py": {"triton"},
    "tests/integrations/test_accelerate.py": {"accelerate"},
    "tests/integrations/test_lightning.py": {"lightning"},
    "tests/integrations/test_torchtitan.py": {"torchtitan", "spmd_types"},
    "tests/integrations/test_trainer.py": {"transformers", "accelerate"},
    "tests/integrations/test_trainer_balance.py": {"transformers", "accelerate"},
    "tests/integrations/test_trainer_subclasses.py": {"transformers", "accelerate"},
    "tests/integrations/test_transformers.py": {"transformers"},
    "tests/kernels/test_triton_binaries.py": {"triton"},
    "tests/sharding/test_spmd_types.py": {"spmd_types"},
}
ROOT = pathlib.Path(__file__).parents[1]


def run(script):
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr
    return done.stdout


def test_importing_patching_and_a_loss_load_no_optional_or_slow_module():
    run("""if True:
        import sys, torch, shardloss, shardloss.testing
        import shardloss.integrations.trl, shardloss.integrations.verl
        import shardloss.integrations.megatron
        logits = torch.zeros(2, 3, requires_grad=True)
        shardloss.cross_entropy(logits, torch.arange(2)).backward()
        shardloss.patch()
        torch.nn.functional.mse_loss(torch.nn.Parameter(torch.ones(1)), torch.ones(1))
        slow = {"spmd_types", "numba", "triton", "rich", "torch._dynamo", "trl", "verl"}
        slow.add("torch.distributed.tensor")
        assert not slow & set(sys.modules), slow & set(sys.modules)
    """)


@pytest.mark.parametrize("name", ["trl", "verl"])
def test_patching_a_missing_framework_names_it(monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    adapter = importlib.import_module(f"shardloss.integrations.{name}")
    adapter.unpatch()
    with pytest.raises(ModuleNotFoundError, match=rf"not installed; shardloss supports {name} \d"):
        adapter.patch()


@pytest.mark.parametrize(
    "hidden",
    [OPTIONAL, *(pytest.param((name,), marks=pytest.mark.slow) for name in OPTIONAL)],
    ids="+".join,
)
def test_the_suite_collects_without_optional_packages(hidden):
    listing = run(f"""if True:
        import sys, pytest
        sys.modules.update(dict.fromkeys({hidden}))  # importing these now raises
        options = ["--collect-only", "-q", "-m", "", "-pno:cacheprovider", "--assert=plain"]
        sys.exit(pytest.main(["tests", *options]))
    """)
    collected = {line.partition("::")[0] for line in listing.splitlines() if "::" in line}
    files = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("tests/**/test_*.py")}
    missing = {name for name in OPTIONAL if name in hidden or not importlib.util.find_spec(name)}
    apart = {path for path in files if path.startswith("tests/frameworks/")}
    assert files - collected == apart | {path for path, needs in NEEDS.items() if needs & missing}
