"""What the tests learn by reading the package's source, so that no list in a test can fall behind it."""

import ast
import contextlib
import functools
import importlib
import importlib.util
from pathlib import Path
from unittest import mock

import torch_fillops as fo
from torch_fillops._core.cache import clear_caches


@functools.cache
def trees():
    """The syntax tree of every module of the package, by the module's name."""
    folder, found = Path(fo.__file__).parent, {}
    for path in {*folder.rglob("*.py"), *(folder / "kernels").rglob("*.py")}:
        found[".".join(path.relative_to(folder.parent).with_suffix("").parts)] = ast.parse(path.read_text("utf-8"))
    return found


def every_kernel():
    """The names of the ``triton.jit`` functions that no other calls, apart from the public ones of ``language``."""
    functions = [
        node
        for tree in trees().values()
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef)
        and any(ast.unparse(d).startswith("triton.jit") for d in node.decorator_list)
    ]
    used = {node.id for function in functions for node in ast.walk(function) if isinstance(node, ast.Name)}
    return {function.name for function in functions} - used - set(fo.language.__all__)


def _read_at_import(node):
    """The names that importing a module reads: all but those in the bodies of its functions."""
    if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load):
        yield node.id if isinstance(node, ast.Name) else node.attr
    for child in [node.args] if isinstance(node, ast.FunctionDef | ast.Lambda) else ast.iter_child_nodes(node):
        yield from _read_at_import(child)


@functools.cache
def _imports(tree):
    return [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]


@functools.cache
def _bindings(module, name):
    """Every ``(module, name)`` that holds this global of ``module``, through any chain of imports."""
    found = [(module, name)]
    assert name not in set(_read_at_import(trees()[module])), f"{module} has used {name} before any patch can"
    for other, tree in trees().items():
        for node in _imports(tree):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), other.rpartition(".")[0])
            for alias in node.names:
                if (source, alias.name) == (module, name):
                    found += _bindings(other, alias.asname or name)
                elif f"{source}.{alias.name}" == module:
                    assert name not in set(_read_at_import(tree)), f"{other} has used {name} before any patch can"
    return found


@contextlib.contextmanager
def patched(module, **values):
    """Replace globals of a module, in every module that has imported them too, with all caches emptied around it."""
    with contextlib.ExitStack() as stack:
        stack.callback(clear_caches)
        for name, value in values.items():
            for holder, held_as in _bindings(module.__name__, name):
                stack.enter_context(mock.patch.object(importlib.import_module(holder), held_as, value))
        clear_caches()
        yield
