"""Declares the C kernels; pyproject.toml has the rest."""

from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("agentspec/engine/kernels/csrc")

setup(
    ext_modules=[
        Extension(
            "agentspec.engine.kernels._native",
            sources=sorted(path.as_posix() for path in SOURCES.glob("*.c")),
            depends=sorted(path.as_posix() for path in SOURCES.glob("*.h")),
            # Contraction would let the compiler round differently in each tile shape.
            # Python's own flags make integers wrap, which keeps index arithmetic in the inner loops.
            extra_compile_args=["-O3", "-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-fno-wrapv", "-pthread"],
            extra_link_args=["-pthread"],
            libraries=["m"],
            py_limited_api=True,
            # Without a compiler the package still installs, and local models run on torch.
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
