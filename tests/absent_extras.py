"""A pytest plugin for environments without the largest extras: a test that fails for want of one counts as skipped."""

import re

import pytest

_ABSENT = re.compile(r"(?:No module named '|This needs )(torch|ray|mkdocs)\b")


def _skipped_if_absent(report):
    text = report.longreprtext + report.capstderr if report.failed else ""
    # Only lines of errors count, not the source that a traceback quotes.
    if found := _ABSENT.search("\n".join(re.findall(r"^(?:E |error: ).*", text, re.MULTILINE))):
        report.outcome, report.longrepr = "skipped", (__file__, 0, f"needs {found[1]}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _skipped_if_absent((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _skipped_if_absent((yield))
