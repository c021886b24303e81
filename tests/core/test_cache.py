"""The caches are bounded, and the tests' patches reach every copy of what they patch."""

import ast

import pytest
import torch

from torch_fillops._core.cache import Recent, Table, _size_guard, cached, clear_caches
from torch_fillops.geometry import norm_tiles, norm_views
from torch_fillops.kernels.common import records

from ..norms.reference import in_chunks
from ..sources import patched, trees


def test_a_cache_is_bounded_and_is_cleared_with_the_others():
    calls = []
    function = cached(2)(calls.append)
    for argument in (1, 2, 1, 3, 2):
        function(argument)
    clear_caches()
    function(2)
    assert calls == [1, 2, 3, 2, 2]


def test_only_the_last_builds_are_found():
    recent = Recent()
    for number in range(6):
        recent.add(lambda given, number=number: given == [number], f"build {number}")
    assert [recent.find([number]) for number in (0, 1, 2, 5)] == [None, None, "build 2", "build 5"]


def test_no_other_cache_escapes_clear_caches():
    """The others hold classes and fingerprints, which must keep their identity, or last for a single call."""
    users = {
        name
        for name, tree in trees().items()
        if {"lru_cache", "cache"} & {getattr(n, "attr", "") for n in ast.walk(tree)}
    }
    allowed = ("_core.cache", "_compat.autograd", "_fusion.entries", "geometry.overlap")
    assert users == {f"torch_fillops.{name}" for name in allowed}


def test_a_patch_reaches_the_modules_that_imported_a_constant():
    with in_chunks():
        assert norm_views.LEAST_SPAN == norm_tiles.LEAST_SPAN == 1
    assert norm_views.LEAST_SPAN == 512


def test_a_constant_that_an_import_has_already_used_cannot_be_patched():
    with pytest.raises(AssertionError, match="has used LINE_BYTES before"), patched(records, LINE_BYTES=1):
        pass


def test_a_table_drops_its_oldest_entry():
    table = Table()
    for number in range(1025):
        table.add(number, -number)
    assert (len(table), table.get(0), table.get(1)) == (1024, None, -1)
    clear_caches()
    assert not table


@pytest.mark.parametrize("same_storage", [True, False])
def test_a_size_guard_sees_a_storage_that_is_smaller(same_storage):
    x = torch.ones(4)
    guard = _size_guard([x])
    x = x if same_storage else torch.ones(4)
    assert guard([x])
    x.untyped_storage().resize_(8)
    assert not guard([x])
