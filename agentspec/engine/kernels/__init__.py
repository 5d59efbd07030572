"""The C kernels for CPUs. csrc/kernels.h gives their layouts and the rule that keeps them exact."""

from importlib.util import find_spec


def kernels_built() -> bool:
    """Return whether the C extension is there. It is not if the package was installed without a C compiler."""
    return find_spec(f"{__name__}._native") is not None
