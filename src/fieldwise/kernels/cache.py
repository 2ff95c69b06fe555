"""Compiled kernels on disk, one file for each signature and CPU.

Numba's own cache misses a change in a helper from another file, is not read from a read-only folder, shares an index
between processes without a lock, and imports its whole compiler and SciPy's BLAS before it loads anything.
"""

import os
import pickle
import platform
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import llvmlite
import numba
import xxhash
from numba.core import config, serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.misc.appdirs import user_cache_dir

_KERNEL_IMPORT = re.compile(rb"\nfrom (fieldwise\.kernels[\w.]*) import (.*)")
_CHECKSUM_BYTES = 16

# What `fieldwise warmup --portable` compiles for, by LLVM's name, and the features that a CPU needs to run that.
# x86-64-v3 is Intel since 2013 and AMD since 2015.
PORTABLE_CPU, _PORTABLE_FEATURES = (
    ("x86-64-v3", {"+avx", "+avx2", "+bmi", "+bmi2", "+f16c", "+fma", "+lzcnt", "+movbe", "+xsave"})
    if platform.machine().lower() in ("x86_64", "amd64")
    else ("generic", set())
)


def folders() -> list[Path]:
    """List where kernels are looked for. They are saved in the first that can be written."""
    package = Path(__file__).parent
    of_this_install = f"fieldwise-{xxhash.xxh3_64_hexdigest(os.fsencode(package))}"
    if config.CACHE_DIR:
        return [Path(config.CACHE_DIR, of_this_install).absolute()]
    return [package / "__pycache__", Path(user_cache_dir("numba", appauthor=False), of_this_install)]


def writable_folder() -> Path | None:
    for folder in folders():
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            TemporaryFile(dir=folder).close()
            return folder
    return None


@cache
def _sources_digest(module: str) -> bytes:
    """Digest the module's source, and that of every kernel module that it imports from."""
    source = Path(sys.modules[module].__file__ or "").read_bytes()
    digest = xxhash.xxh3_128(source)
    for origin, names in _KERNEL_IMPORT.findall(source):
        for imported in (origin, *(origin + b"." + name.strip() for name in names.split(b","))):
            if imported.decode() in sys.modules:
                digest.update(_sources_digest(imported.decode()))
    return digest.digest()


def _runnable_targets(codegen: Any) -> list[tuple[str, str, str]]:
    """List the targets, as triple, CPU and features, whose code runs here. The first is the fastest."""
    triple, _, features = own = codegen.magic_tuple()
    return [own, (triple, PORTABLE_CPU, "")] if _PORTABLE_FEATURES.issubset(features.split(",")) else [own]


class KernelCache(NullCache):
    """A file is a checksum and a pickle. The checksum also covers the sources, so a stale file counts as damaged."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._name = f"{function.__module__.removeprefix('fieldwise.kernels.')}.{function.__name__}"
        self._stamp = _sources_digest(function.__module__) + f"{numba.__version__} {llvmlite.__version__}".encode()

    def _file_name(self, signature: Any, target: tuple[str, str, str]) -> str:
        variant = repr((signature, target, sys.implementation.cache_tag, getattr(sys, "abiflags", "")))
        return f"{self._name}-{xxhash.xxh3_64_hexdigest(variant.encode())}.kernel"

    def _checksum(self, pickled: bytes) -> bytes:
        return xxhash.xxh3_128_digest(self._stamp + pickled)

    def _read(self, path: Path) -> bytes | None:
        with suppress(OSError):
            content = path.read_bytes()
            if content[:_CHECKSUM_BYTES] == self._checksum(pickled := content[_CHECKSUM_BYTES:]):
                return pickled
        return None

    def load_overload(self, signature: Any, context: Any) -> CompileResult | None:
        for target in _runnable_targets(context.codegen()):
            for folder in folders():
                if pickled := self._read(folder / self._file_name(signature, target)):
                    if b"NRT_" in pickled:  # It calls Numba's runtime, which comes with the compiler.
                        context.refresh()
                    return CompileResult._rebuild(context, *pickle.loads(pickled))
        return None

    def save_overload(self, signature: Any, result: CompileResult) -> None:
        # Dynamic globals are addresses in this process.
        if result.library.has_dynamic_globals or (folder := writable_folder()) is None:
            return
        # The environments of Numba's own functions hold nothing that a kernel reads, and would import their modules.
        *parts, environments = result._reduce()
        pickled = serialize.dumps((*parts, tuple(environment for environment in environments if environment.consts)))
        _write(folder / self._file_name(signature, result.codegen.magic_tuple()), self._checksum(pickled) + pickled)


def _write(path: Path, content: bytes) -> None:
    """Write the file whole or not at all. A kernel that cannot be saved still runs."""
    unfinished = path.with_suffix(f".{os.urandom(4).hex()}")
    try:
        unfinished.write_bytes(content)
        unfinished.replace(path)
    except OSError:
        with suppress(OSError):
            unfinished.unlink()
