"""The kernels for CPUs other than this one, run under emulation."""

import shutil
import subprocess
from pathlib import Path

import pytest

from agentspec.engine import kernels
from agentspec.engine.kernels import _native

ARM_CC, QEMU = "aarch64-linux-gnu-gcc", "qemu-aarch64"
SOURCES = Path(kernels.__file__).with_name("csrc")
HERE = Path(__file__).parent
# Without unrolling, a set compiles in a few seconds.
QUICKLY = ["-O1", "-DUNROLLED=", "-fno-strict-aliasing"]

pytestmark = pytest.mark.skipif("avx2" not in _native.instruction_sets(), reason="needs AVX2")


def output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def built(program, compiler, names, *options):
    flags = ["-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-pthread", "-static", f"-I{SOURCES}", *options]
    sources = [HERE / "fingerprint.c", SOURCES / "pool.c", *(SOURCES / f"{name}.c" for name in names)]
    sets = ",".join(f"&{name}_kernels" for name in names)
    output(compiler, *flags, f"-DSETS={sets}", *sources, "-lm", "-o", program)
    return program


@pytest.fixture(scope="module")
def avx2_hash(tmp_path_factory):
    return output(built(tmp_path_factory.mktemp("avx2") / "program", "cc", ["avx2"], *QUICKLY))


@pytest.mark.skipif(not (shutil.which(ARM_CC) and shutil.which(QEMU)), reason="needs gcc-aarch64-linux-gnu, qemu-user")
def test_arm_computes_the_bits_that_avx2_does_with_sdot_and_without(tmp_path, avx2_hash):
    program = built(tmp_path / "program", ARM_CC, ["portable", "neon_dot"], *QUICKLY)
    assert output(QEMU, "-cpu", "max", program) == 2 * avx2_hash
    listing = output("aarch64-linux-gnu-objdump", "--disassemble", program)
    assert all(f"\t{instruction}\t" in listing for instruction in ("sdot", "smlal", "fcvtl", "fmla"))


@pytest.mark.parametrize("name", ["avx_vnni", "avx512", "avx512_vnni"])
def test_a_set_that_this_cpu_lacks_computes_the_bits_that_avx2_does(tmp_path, avx2_hash, name):
    if name in _native.instruction_sets():
        pytest.skip("test_runners.py runs it on the CPU itself")
    emulated = ["-mavx2", "-mfma", "-mf16c", "-include", HERE / "emulated_x86.h"]
    assert output(built(tmp_path / "program", "cc", [name], *QUICKLY, *emulated)) == avx2_hash
