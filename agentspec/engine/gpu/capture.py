"""CUDA graphs: the one part that cannot run without a card."""

import torch

from agentspec.engine.gpu.fixed_passes import Work


class CudaGraphCapture:
    """Captures work as CUDA graphs. They share their scratch memory, so they must run one at a time."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._memory = torch.cuda.graph_pool_handle()

    def __call__(self, work: Work) -> Work:
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        # Entered here too, because a capture that fails does not put the stream back.
        with torch.cuda.stream(self._stream):
            work()  # Triton compiles and cuBLAS allocates on first use, which a capture forbids
            with torch.cuda.graph(graph, self._memory, self._stream, capture_error_mode="thread_local"):
                work()
        torch.cuda.current_stream().wait_stream(self._stream)
        return graph.replay
