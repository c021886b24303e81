"""``torch_fillops.kernels`` in a clone that was made without symlinks, as on Windows.

Everywhere else, Python finds the folder of this name first.
"""

from pathlib import Path

__path__ = [str(Path(__file__).parent.parent / "triton_kernels")]
