"""Launches that overlap the one before them, which NVIDIA calls programmatic dependent launch.

A kernel whose constant ``WAITS`` is set may start once all programs of the kernel before it have called
``release_next``. Each of its programs must call ``wait_for_previous``, and before that may only read what is older than
the previous kernel. That kernel must be one of ours, from the same call. ``Variant`` clears ``WAITS`` and ``RELEASES``
where a GPU has no such launches.
"""

import triton
import triton.language as tl


@triton.jit
def release_next(RELEASES: tl.constexpr) -> None:
    if RELEASES:
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def wait_for_previous(WAITS: tl.constexpr) -> None:
    if WAITS:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)
