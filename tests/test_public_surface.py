"""Programs rely on every line of public_surface.txt, which lists the last release's names, flags and routes.

Names, keywords and flags may be added. Before a release, `python tests/test_public_surface.py` records them too.
"""

import ast
import inspect
import re
from pathlib import Path

import pytest

import fieldwise as fw
from fieldwise.cli import config
from fieldwise.cli.app import app
from fieldwise.serving.app import create_app

SNAPSHOT = Path(__file__).with_name("public_surface.txt")


def signature(function):
    parameters = [
        p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values() if p.name != "self"
    ]
    return str(inspect.Signature(parameters))


def python_names():
    for name in fw.__all__:
        public = getattr(fw, name)
        is_error = isinstance(public, type) and issubclass(public, Exception)
        yield f"{name}: {public.__base__.__name__}" if is_error else name + signature(public)
        if not hasattr(public, "fit"):
            continue
        for member in dir(public):
            home = next(base for base in public.__mro__ if member in vars(base))
            if (
                not member.startswith("_")
                and home.__module__.startswith("fieldwise")
                and not member.endswith("_request")
            ):
                value = vars(home)[member]
                yield f"{name}.{member}{signature(value) if callable(value) else ''}"


def flags():
    for command in app:
        if not command.startswith("-"):
            arguments = app[command].assemble_argument_collection(default_parameter=app.default_parameter)
            yield f"fieldwise {command} " + " ".join(
                name for a in arguments if a.show and a.parse for name in a.names if name != "*"
            )


def routes():
    for route in create_app(None).routes:
        if hasattr(route, "methods"):
            yield f"{min(route.methods)} {route.path}"


def surface():
    return [*python_names(), *flags(), "config " + " ".join(config.KEYS), *routes()]


def parsed(line):
    """A line's name, what it takes by position (in order), and all that it takes by name with the defaults."""
    if line.startswith(("fieldwise ", "config ")):
        name = re.match(r"fieldwise \w+|config", line)[0]
        words = line.removeprefix(name).split()
        return name, [word for word in words if word.isupper()], dict.fromkeys(words, "optional")
    name, bracket, rest = line.partition("(")
    if not bracket:
        return line, [], {}
    arguments = ast.parse(f"def f({rest}: pass").body[0].args
    in_order = arguments.posonlyargs + arguments.args
    defaults = [None] * (len(in_order) - len(arguments.defaults)) + arguments.defaults + arguments.kw_defaults
    by_name = {a.arg: d and ast.unparse(d) for a, d in zip(in_order + arguments.kwonlyargs, defaults, strict=True)}
    by_name |= {stars: "optional" for stars, a in (("*", arguments.vararg), ("**", arguments.kwarg)) if a}
    return name + "()", [a.arg for a in in_order], by_name


def broken(released, current):
    """The released lines that a program could no longer rely on."""
    now = {name: (in_order, by_name) for name, in_order, by_name in map(parsed, current)}

    def still_holds(name, in_order, by_name):
        if name not in now:
            return False
        in_order_now, by_name_now = now[name]
        newly_required = [key for key, default in by_name_now.items() if key not in by_name and default is None]
        is_kept = in_order_now[: len(in_order)] == in_order and by_name.items() <= by_name_now.items()
        return is_kept and not newly_required

    return [line for line in released if not still_holds(*parsed(line))]


def test_nothing_that_was_released_is_removed_or_changed():
    assert broken(SNAPSHOT.read_text("utf-8").splitlines(), surface()) == []


@pytest.mark.parametrize(
    ("released", "current", "is_break"),
    [
        ("f(x, y=1, *, z=2)", "f(x, y=1, w=0, *, new=3, z=2)", False),
        ("f(x, y=1, *, z=2)", "f(x, y=1)", True),
        ("f(x, y=1, *, z=2)", "f(x, y=1, *, z=3)", True),
        ("f(x, y=1, *, z=2)", "f(x, *, y=1, z=2)", True),
        ("f(x, y=1, *, z=2)", "f(x, w=0, y=1, *, z=2)", True),
        ("f(x, y=1, *, z=2)", "f(x, y=1, *, z=2, needed)", True),
        ("f(x)", "g(x)", True),
        ("Model.coef_", "Model.coef_()", True),
        ("fieldwise train FILES --seed", "fieldwise train FILES --new --seed", False),
        ("fieldwise train FILES --seed", "fieldwise train FILES --random-state", True),
        ("fieldwise predict MODEL FILES", "fieldwise predict FILES MODEL", True),
        ("POST /predict", "GET /predict", True),
    ],
)
def test_what_counts_as_a_break(released, current, is_break):
    assert broken([released], [current]) == [released] * is_break


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(surface()) + "\n", "utf-8")
