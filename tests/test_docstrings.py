"""Every public class, function and method has numpydoc that matches its signature, and its examples run."""

import doctest
import inspect

import pytest
from numpydoc.validate import validate

import fieldwise as fw

# A docstring and a summary; every parameter, in order, with a type and a description; and what is returned.
RULES = {"GL06", "GL07", "GL08", "SS01", "PR01", "PR02", "PR03", "PR04", "PR07", "PR10", "RT01", "RT03"}


def methods_of(name):
    public = getattr(fw, name)
    if hasattr(public, "fit"):
        for member, value in inspect.getmembers(public, inspect.isfunction):
            if not member.startswith("_") and value.__module__.startswith("fieldwise"):
                yield f"{name}.{member}"


def faults(name, rules):
    return [f"{name}: {message}" for code, message in validate(f"fieldwise.{name}")["errors"] if code in rules]


@pytest.mark.parametrize("name", fw.__all__)
def test_numpydoc_is_complete(name):
    assert (
        faults(name, RULES | {"EX01"}) + [fault for method in methods_of(name) for fault in faults(method, RULES)] == []
    )


@pytest.mark.parametrize("name", fw.__all__)
def test_the_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = doctest.DocTestParser().get_doctest(inspect.getdoc(getattr(fw, name)), {}, name, None, None)
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE).run(examples)
    assert attempted and not failed


def test_every_fitted_attribute_is_described():
    model = fw.FMClassifier(2, max_epochs=1).fit({"city": ["Oslo", "Lima"]}, [0, 1])
    described = inspect.getdoc(model).partition("Attributes")[2]
    attributes = [name for name in dir(model) if name.endswith("_") and not name.startswith("_")]
    assert len(attributes) > 10 and [name for name in attributes if f"\n{name} : " not in described] == []
    assert "\n    None\n" not in described
