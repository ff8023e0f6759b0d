"""The kernels' disk cache, which can cost time but never a call.

numba's own looks only at the file of the decorated function, trusts what it reads, and writes its
index before its data. So it serves old code after an upgrade, and raises on a full disk or a cut
file. Here each entry is one file with a checksum, so a torn write needs no lock either.
"""

import contextlib
import hashlib
import pathlib
import pickle
from collections.abc import Callable

import llvmlite
import numba
from numba.core import base, caching, compiler, serialize
from numba.core.codegen import Codegen

from shardloss._version import __version__
from shardloss.kernels import contract

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def _origin() -> bytes:
    """Stands for all that the machine code is made from."""
    files = [*sorted(pathlib.Path(__file__).parent.glob("*.py")), pathlib.Path(contract.__file__)]
    versions = f"{__version__} {numba.__version__} {llvmlite.__version__}".encode()
    return hashlib.sha256(b"".join([versions, *[file.read_bytes() for file in files]])).digest()


try:
    _ORIGIN: bytes | None = _origin()  # now, since the files may be replaced while a job runs
except OSError:
    _ORIGIN = None


class DiskCache(caching.NullCache):
    """Raises RuntimeError if the sources cannot be read, or no cache directory is writable."""

    def __init__(self, function: Callable[..., object]) -> None:
        if _ORIGIN is None:
            raise RuntimeError("the kernels' sources cannot be read")
        self._origin, self._format = _ORIGIN, caching.CompileResultCacheImpl(function)

    def load_overload(self, signature: object, context: base.BaseContext) -> object:
        context.refresh()
        try:
            entry = self._file(signature, context.codegen()).read_bytes()
        except OSError:
            return None
        checksum, code = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
        if checksum != self._checksum(code):
            return None
        return self._format.rebuild(context, pickle.loads(code))

    def save_overload(self, signature: object, compiled: compiler.CompileResult) -> None:
        if self._format.check_cachable(compiled):
            code = serialize.dumps(self._format.reduce(compiled))
            with contextlib.suppress(OSError):
                self._format.locator.ensure_cache_path()
                self._file(signature, compiled.codegen).write_bytes(self._checksum(code) + code)

    def _checksum(self, code: bytes) -> bytes:
        return hashlib.sha256(self._origin + code).digest()

    def _file(self, signature: object, codegen: Codegen) -> pathlib.Path:
        """Hosts with different CPUs may share a disk."""
        variant = hashlib.sha256(repr((signature, codegen.magic_tuple())).encode()).hexdigest()
        name = f"{self._format.filename_base}.{variant[:16]}.nbc"
        return pathlib.Path(self._format.locator.get_cache_path(), name)
