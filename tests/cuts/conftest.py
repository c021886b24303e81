import pytest

from ..fusion.models import fusing_at_any_size


@pytest.fixture(autouse=True)
def _any_size():
    with fusing_at_any_size():
        yield
