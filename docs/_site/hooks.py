"""MkDocs hooks that add the generated reference to the manual."""

import re

import python_reference
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

from fieldwise.cli.app import app


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for name, text in python_reference.pages().items():
        files.append(File.generated(config, f"reference/{name}.md", content=text))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    if page.file.src_uri == "reference/commands.md":
        commands = app.generate_docs()
        markdown += "\n" + commands[commands.index("\n## fieldwise ") :]
    return re.sub(r"(?m)^\|.*", _with_plain_bars_in_code, markdown)


def _with_plain_bars_in_code(table_row: re.Match[str]) -> str:
    """In a table, GitHub needs a backslash before a bar even within code, where Python-Markdown would show it."""
    return re.sub(r"`[^`]*`", lambda code: code[0].replace(r"\|", "|"), table_row[0])
