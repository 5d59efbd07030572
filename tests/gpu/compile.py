"""`python -m tests.gpu.compile 80`: compiles what a model of 8B shape launches, without a card."""

import json
import re
import sys
from unittest.mock import patch

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from agentspec.engine import devices
from agentspec.engine.gpu.geometry import ModelDimensions
from agentspec.engine.gpu.int4_matrix import GpuInt4Matrix
from agentspec.engine.gpu.model import GpuModel
from agentspec.engine.gpu.weights import GpuLayerWeights, GpuLinear, GpuRope, GpuWeights
from agentspec.engine.runners.base import SequenceChunk
from tests.gpu.support import intercepting

TYPES = {
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.float32: "*fp32",
    torch.int32: "*i32",
    torch.uint8: "*u8",
}
# The rows of each pass that is compiled, by architecture. A T4 leaves large passes to torch.
PASSES = {
    75: {torch.float16: (1, 32)},
    80: {torch.bfloat16: (1, 32, 2048), torch.float16: (1,)},
    90: {torch.bfloat16: (1, 32, 2048)},
}


def shapes_only(dtype):
    def matrix(*shape):
        return GpuLinear(torch.empty(shape, dtype=dtype, device="meta"))

    def in_4_bits(outputs, inputs):
        codes = torch.empty(inputs // 64, outputs, 32, dtype=torch.uint8, device="meta")
        scales = torch.empty(inputs // 64, 2, outputs, dtype=torch.float16, device="meta")
        return GpuLinear(GpuInt4Matrix(codes, scales, scales, inputs))

    norm = torch.empty(4096, device="meta")
    rotation = GpuRope(torch.empty(8192, 128, device="meta"), torch.empty(40, 128, device="meta"), 1e-5)
    # One matrix in 4 bits stands for all, which differ only in their sizes.
    layer = GpuLayerWeights(
        norm, matrix(6144, 4096), rotation, matrix(4096, 4096), norm, matrix(28_672, 4096), in_4_bits(4096, 14_336)
    )
    geometry = ModelDimensions(4096, 14_336, 32, 8, 128, 1000, 1e-5, True, (None,))
    return GpuWeights(geometry, matrix(1000, 4096).weight, [layer], norm, matrix(1000, 4096))


def main(architecture):
    seen = set()

    def build(kernel, grid, arguments, constants):
        options = {name: constants.pop(name) for name in ("num_warps", "num_stages") if name in constants}
        types = [
            TYPES[one.dtype] if torch.is_tensor(one) else {int: "i32", float: "fp32"}[type(one)] for one in arguments
        ]
        if (key := repr((kernel.fn.__name__, types, constants))) in seen:
            return
        seen.add(key)
        signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
        aligned = {(at,): [["tt.divisibility", 16]] for at, kind in enumerate(types) if kind.startswith("*")}
        source = ASTSource(kernel, signature, constants, aligned)
        built = triton.compile(source, target=GPUTarget("cuda", architecture, 32), options=options)
        ptx = built.asm["ptx"]
        facts = {"binary": len(built.asm["cubin"]), "shared": built.metadata.shared, "tensor_cores": "mma" in ptx}
        print(json.dumps({"name": kernel.fn.__name__, "target": re.search(r"\.target (\w+)", ptx)[1]} | facts))

    from_ampere = architecture >= 80
    with intercepting(build), patch.object(devices, "triton_uses_tensor_cores", lambda device: from_ampere):
        for dtype, sizes in PASSES[architecture].items():
            model = GpuModel(shapes_only(dtype), 4096, triton_attention=True, fused=True, triton_int4=True)
            for rows in sizes:
                model.hidden(model.batch([SequenceChunk(np.zeros(rows, np.int32), np.arange(4000, dtype=np.int32), 1)]))


if __name__ == "__main__":
    main(int(sys.argv[1]))
