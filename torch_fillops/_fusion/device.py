"""How fast a device is, for estimates."""

import torch

from .._core.cache import cached

FLOPS_PER_BYTE = 200
"""What tensor cores do in the time that one byte takes."""


@cached()
def bytes_per_second(device: torch.device) -> float:
    """Under the interpreter, that of a large GPU. Asking the driver for a clock rate takes most of a millisecond."""
    if device.type != "cuda":
        return 3e12
    card = torch.cuda.get_device_properties(device)
    return 0.9 * 2e3 * card.memory_clock_rate * card.memory_bus_width / 8  # Two transfers for each kHz, less overheads.
