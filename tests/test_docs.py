"""Every Python and console block of the README and the docs runs, in order, beside the example data."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_command(line, cli):
    """fieldwise runs in this process, which saves its start-up time, unless the line needs a shell."""
    words = shlex.split(line, comments=True)
    if words[0] == "fieldwise" and not re.search(r"\s[|<>&]|\$", line):
        cli(*words[1:])
    else:
        prefix = f"PATH={shlex.quote(str(Path(sys.executable).parent))}:$PATH; "
        subprocess.run(["bash", "-eo", "pipefail", "-c", prefix + line], check=True, timeout=120)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_page(page, cli, tmp_path):
    shutil.copytree(ROOT / "examples" / "data", tmp_path, dirs_exist_ok=True)
    text, namespace = page.read_text("utf-8"), {"__name__": "__main__"}
    for language, name, code in re.findall(r"^```(\w+) ?(\S*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if name:  # "```toml ads.toml" is a file that later blocks use
            Path(name).write_text(code, "utf-8")
        elif language == "python":
            exec(compile(code, str(page), "exec"), namespace)
        elif language == "console":
            for line in re.findall(r"^\$ (.*)", code.replace("\\\n", " "), re.MULTILINE):
                run_command(line, cli)
    for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", text):
        assert (page.parent / link).exists(), f"{page.name} links to {link}"
