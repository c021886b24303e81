import pytest
import torch


@pytest.fixture(autouse=True)
def _in_full_precision():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
