"""Programs rely on every line of public_surface.txt. Add lines; never change or remove one.

`python tests/test_public_surface.py` writes the file again.
"""

import inspect
from pathlib import Path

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


def test_the_public_surface_is_as_recorded():
    assert surface() == SNAPSHOT.read_text("utf-8").splitlines()


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(surface()) + "\n", "utf-8")
