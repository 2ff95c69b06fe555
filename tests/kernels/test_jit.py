import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fieldwise
from fieldwise.kernels.cache import PORTABLE_CPU, _runnable_targets

CALL = """
import sys
from fieldwise.kernels.outer import answer
print(answer(), "loaded" if answer.stats.cache_hits else "compiled", "scipy.linalg" in sys.modules)
"""


class Package:
    """A copy of the decorators, with one kernel whose helper is in another file."""

    def __init__(self, root):
        self.root, self.kernels = root, root / "fieldwise" / "kernels"
        self.kernels.mkdir(parents=True)
        for package in self.kernels, self.kernels.parent:
            (package / "__init__.py").write_text("# A package.\n")
        for name in "jit.py", "cache.py", "compiler.py":
            shutil.copy(Path(fieldwise.__file__).parent / "kernels" / name, self.kernels)
        (self.kernels / "outer.py").write_text(
            "from fieldwise.kernels.jit import kernel\nfrom fieldwise.kernels import inner\n"
            "@kernel\ndef answer():\n    return inner.helper()\n"
        )
        self.set_answer(1)

    def set_answer(self, value):
        shutil.rmtree(self.kernels / "__pycache__", ignore_errors=True)  # Bytecode is stamped in whole seconds.
        (self.kernels / "inner.py").write_text(
            f"from fieldwise.kernels.jit import inline\n@inline\ndef helper():\n    return {value}\n"
        )

    def call(self, **variables):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
        environment |= {"PYTHONPATH": str(self.root), "NUMBA_CACHE_DIR": str(self.root / "cache")} | variables
        return subprocess.check_output([sys.executable, "-c", CALL], env=environment, text=True).split()


@pytest.fixture
def package(tmp_path):
    return Package(tmp_path)


def test_a_kernel_loads_without_the_compiler_until_a_helper_changes_or_its_file_is_damaged(package):
    assert package.call()[:2] == ["1", "compiled"]
    assert package.call() == ["1", "loaded", "False"]
    package.set_answer(2)
    assert package.call()[:2] == ["2", "compiled"]
    (saved,) = package.root.rglob("*.kernel")
    saved.write_bytes(saved.read_bytes()[:-100])
    assert package.call()[:2] == ["2", "compiled"]


def test_a_kernel_runs_where_it_cannot_be_saved(package):
    (package.root / "cache").write_text("a file, where the folder would be")
    assert package.call()[:2] == ["1", "compiled"]


def test_a_portable_kernel_is_loaded_by_another_cpu(package):
    from numba.core.registry import cpu_target

    if len(_runnable_targets(cpu_target.target_context.codegen())) == 1:
        pytest.skip(f"this CPU is below {PORTABLE_CPU}")
    assert package.call(NUMBA_CPU_NAME=PORTABLE_CPU, NUMBA_CPU_FEATURES="")[:2] == ["1", "compiled"]
    assert package.call()[:2] == ["1", "loaded"]
    if PORTABLE_CPU != "generic":
        assert package.call(NUMBA_CPU_NAME="generic")[:2] == ["1", "compiled"]
