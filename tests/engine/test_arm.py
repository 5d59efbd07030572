"""The portable kernels, built for Arm and run under emulation."""

import shutil
import subprocess
from pathlib import Path

import pytest

from agentspec.engine import kernels
from agentspec.engine.kernels import _native

ARM_CC, QEMU = "aarch64-linux-gnu-gcc", "qemu-aarch64"
SOURCES = Path(kernels.__file__).with_name("csrc")

pytestmark = pytest.mark.skipif(
    not (shutil.which(ARM_CC) and shutil.which(QEMU) and "avx2" in _native.instruction_sets()),
    reason="needs AVX2, and Debian's gcc-aarch64-linux-gnu and qemu-user",
)


def output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def built(folder, compiler, name):
    flags = ["-O3", "-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-pthread", "-static", f"-I{SOURCES}"]
    sources = [Path(__file__).with_name("fingerprint.c"), SOURCES / f"{name}.c", SOURCES / "pool.c"]
    output(compiler, *flags, f"-DKERNELS={name}_kernels", *sources, "-lm", "-o", folder / name)
    return folder / name


def test_arm_computes_the_bits_that_avx2_does_and_does_so_on_vectors(tmp_path):
    arm = built(tmp_path, ARM_CC, "portable")
    assert output(QEMU, arm) == output(built(tmp_path, "cc", "avx2"))
    for function, wanted in [("multiply_tiles", "smlal"), ("multiply_keys", "fcvtl"), ("multiply_values", "fmla")]:
        listing = output("aarch64-linux-gnu-objdump", f"--disassemble={function}", arm)
        assert f"\t{wanted}\t" in listing
        assert "\tfmadd\t" not in listing
