"""Every Python and console block of the README and the manual runs, in order, beside the example data."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fieldwise as fw

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', re.DOTALL | re.MULTILINE)


def name_of(page):
    return page.relative_to(ROOT).with_suffix("").as_posix()


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    """The example data, and a model like that of the start page, without the time of its search."""
    folder = shutil.copytree(ROOT / "examples" / "data", tmp_path_factory.mktemp("docs"), dirs_exist_ok=True)
    fw.FMClassifier(4, learning_rate=0.1, l2=0.1).fit(folder / "clicks-train.csv", "clicked").save(folder / "ads.fw")
    return folder


def run_command(line, cli):
    """fieldwise runs in this process, which saves its start-up time, unless the line needs a shell."""
    words = shlex.split(line, comments=True)
    if words[0] == "fieldwise" and not re.search(r"\s[|<>&]|\$", line):
        cli(*words[1:])
    else:
        prefix = f"PATH={shlex.quote(str(Path(sys.executable).parent))}:$PATH; "
        subprocess.run(["bash", "-eo", "pipefail", "-c", prefix + line], check=True, timeout=120)


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=name_of)
def test_the_code_runs(page, examples, cli, tmp_path):
    text, namespace = page.read_text("utf-8"), {"__name__": "__main__"}
    not_given = [] if "`ads.fw` from" in text else ["ads.fw"]
    shutil.copytree(examples, tmp_path, ignore=shutil.ignore_patterns(*not_given), dirs_exist_ok=True)
    for language, file_name, code in BLOCK.findall(text):
        if file_name:
            Path(file_name).write_text(code, "utf-8")
        elif language == "python":
            exec(compile(code, str(page), "exec"), namespace)
        elif language == "console":
            for line in re.findall(r"^\$ (.*)", code.replace("\\\n", " "), re.MULTILINE):
                run_command(line, cli)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text("utf-8")), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_links_hold_in_the_repository():
    """The site's build checks its own links, but has pages that the repository lacks, and not the README."""
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text("utf-8"))):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors_of(target)), f"{page}: {path}#{anchor}"


def test_the_pages_that_the_source_names_exist():
    sources = "".join(path.read_text("utf-8") for path in (ROOT / "src").rglob("*.py"))
    named = set(re.findall(r"docs/[\w/-]+\.md", sources))
    assert named and [name for name in named if not (ROOT / name).exists()] == []
