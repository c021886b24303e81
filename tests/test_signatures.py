"""Every released function, class and method can still be imported from where it was, and takes the calls it took."""

import importlib.util
import inspect
import pkgutil
from pathlib import Path

import pytest

import torch_fillops as fo

# Every released form of every public name. Add lines, and change none: a signature may only gain optional parameters.
SIGNATURES = Path(__file__).with_name("signatures.txt").read_text().splitlines()
PUBLIC_MODULES = ["torch_fillops", "torch_fillops.nn", "torch_fillops.language", "torch_fillops.errors"]
if importlib.util.find_spec("triton") is None:  # A CPU build of torch brings none.
    PUBLIC_MODULES.remove("torch_fillops.language")
    SIGNATURES = [line for line in SIGNATURES if not line.startswith("torch_fillops.language.")]


def path_of(line):
    return line.partition("(")[0]


def parameters_of(function):
    """As ``{name: (kind, default)}``. Triton wraps the functions of ``language``, and their defaults."""
    parameters = inspect.signature(getattr(function, "fn", function)).parameters.values()
    return {p.name: (p.kind, getattr(p.default, "value", p.default)) for p in parameters}


def takes_every_call_of(released, present):
    positional = [name for name, (kind, _) in released.items() if kind is not inspect.Parameter.KEYWORD_ONLY]
    added = present.keys() - released.keys()
    return (
        list(present)[: len(positional)] == positional
        and all(name in present and present[name][0] <= kind for name, (kind, _) in released.items())
        and all(default in (inspect.Parameter.empty, present[name][1]) for name, (_, default) in released.items())
        and all(present[name][1] is not inspect.Parameter.empty for name in added)
    )


def parse(line):
    return parameters_of(eval(f"lambda {line.partition('(')[2][:-1]}: None"))


@pytest.mark.parametrize("line", SIGNATURES, ids=path_of)
def test_a_released_name_takes_the_calls_that_it_took(line):
    found = pkgutil.resolve_name(path_of(line))
    assert callable(found)
    assert "(" not in line or takes_every_call_of(parse(line), parameters_of(found))


@pytest.mark.parametrize(
    ("present", "is_compatible"),
    [
        ("f(a, b=1, c=2, *, d=3, e=4)", True),
        ("f(a=0, b=1, d=3)", True),
        ("f(a, c=2, b=1, *, d=3)", False),
        ("f(a, b=2, *, d=3)", False),
        ("f(a, *, b=1, d=3)", False),
        ("f(a, b=1)", False),
        ("f(a, b=1, *, d=3, e)", False),
    ],
)
def test_only_optional_parameters_may_be_added(present, is_compatible):
    assert takes_every_call_of(parse("f(a, b=1, *, d=3)"), parse(present)) == is_compatible


def public_paths():
    for name in PUBLIC_MODULES:
        module = pkgutil.resolve_name(name)
        for member in getattr(module, "__all__", None) or [n for n in vars(module) if not n.startswith("_")]:
            yield f"{name}.{member}"
            if inspect.isclass(kind := getattr(module, member)):
                yield from (f"{name}.{member}.{m}" for m in ("add", "run", "forward") if m in vars(kind))


def test_every_public_name_is_recorded():
    assert set(public_paths()) == set(map(path_of, SIGNATURES))


def test_the_submodules_are_attributes_of_the_package():
    assert [getattr(fo, name.rpartition(".")[2]).__name__ for name in PUBLIC_MODULES[1:]] == PUBLIC_MODULES[1:]
    assert isinstance(fo.__version__, str)
    assert fo.errors.ArgumentError.__bases__ == (ValueError, RuntimeError)
