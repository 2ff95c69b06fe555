import os
import shutil
import subprocess
import sys
from pathlib import Path

import fieldwise

CALL = "from fieldwise.kernels.outer import answer; print(answer(), len(answer.stats.cache_hits))"


def test_a_cached_kernel_is_compiled_again_when_a_helper_in_another_file_changes(tmp_path):
    kernels = tmp_path / "fieldwise" / "kernels"
    kernels.mkdir(parents=True)
    for package in kernels, kernels.parent:
        (package / "__init__.py").write_text("# A package.\n")
    shutil.copy(Path(fieldwise.__file__).parent / "kernels" / "jit.py", kernels)
    (kernels / "outer.py").write_text(
        "from fieldwise.kernels.jit import kernel\nfrom fieldwise.kernels import inner\n"
        "@kernel\ndef answer():\n    return inner.helper()\n"
    )

    def result_and_cache_hits(value):
        (kernels / "inner.py").write_text(
            f"from fieldwise.kernels.jit import inline\n@inline\ndef helper():\n    return {value}\n"
        )
        environment = os.environ | {"PYTHONPATH": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
        return subprocess.check_output([sys.executable, "-c", CALL], env=environment, text=True).split()

    assert [result_and_cache_hits(value) for value in (1, 1, 2)] == [["1", "0"], ["1", "1"], ["2", "0"]]
