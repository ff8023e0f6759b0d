"""The other libraries' wheels: fetched where there is a network, unpacked where there is none."""

import importlib.util
import pathlib
import shutil
import subprocess
import sys

FOLDER = pathlib.Path(__file__).resolve().parents[2] / ".peers"

# By module, with what each imports beyond torch, Triton and what those two bring.
REQUIREMENTS = {
    "liger_kernel": ["liger-kernel==0.8.7"],
    "cut_cross_entropy": ["cut-cross-entropy==25.1.1"],
    "quack": ["quack-kernels==0.6.5", "torch-c-dlpack-ext==0.1.5", "einops==0.8.2"],
    # The compiler of quack, and of Liger's CuTe kernels.
    "cutlass": [
        "nvidia-cutlass-dsl==4.7.1",
        "nvidia-cutlass-dsl-libs-core==4.7.1",
        "nvidia-cutlass-dsl-libs-base==4.7.1",
        "nvidia-cutlass-dsl-libs-cu13==4.7.1",
        "apache-tvm-ffi==0.1.16",
    ],
}
# pip matches these exactly, and not as lower bounds.
_PLATFORMS = ["manylinux_2_28_x86_64", "manylinux2014_x86_64"]


def fetch(module, python_version):
    """Download one library's wheels afresh. Returns their MiB."""
    discard(module)
    target = [f"--python-version={python_version}", *(f"--platform={tag}" for tag in _PLATFORMS)]
    options = ["--only-binary=:all:", *target, "--dest", FOLDER / module]
    _pip("download", *options, *REQUIREMENTS[module])
    return sum(wheel.stat().st_size for wheel in fetched(module)) / 2**20


def fetched(module):
    return sorted((FOLDER / module).glob("*.whl"))


def discard(module):
    shutil.rmtree(FOLDER / module, ignore_errors=True)


def site_of(module, root):
    # quack's fused loss fails to import unless its compiler lies in a folder of this name.
    return root / module / "site-packages"


def lacking(peer):
    return [x for x in peer.modules if not (fetched(x) or importlib.util.find_spec(x))]


def install(peer, root, timeout):
    """Returns the row to show if it cannot be had. Fetched wheels go before an installed copy."""
    if modules := lacking(peer):
        return {"missing": f"{modules[0]} is not installed"}
    try:
        for module in peer.modules:
            _unpack(module, root, timeout)
    except subprocess.TimeoutExpired:
        return {"missing": "its wheels took too long to install"}
    except subprocess.CalledProcessError as error:
        return {"missing": f"pip refused the wheels: {error.stderr.strip()[-100:]}"}
    return None


def _unpack(module, root, timeout):
    """Install one library's fetched wheels, if any, at its `site_of`."""
    wheels, destination = fetched(module), site_of(module, root)
    if wheels and not destination.exists():
        options = ["--no-index", "--no-compile", "--no-cache-dir", "--target", destination]
        _pip("install", *options, *wheels, timeout=timeout)


def _pip(command, *arguments, timeout=None):
    words = [sys.executable, "-m", "pip", command, "--quiet", "--no-deps", *arguments]
    subprocess.run(words, capture_output=True, text=True, check=True, timeout=timeout)
