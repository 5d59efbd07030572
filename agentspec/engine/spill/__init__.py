"""Keeps KV beyond eviction and the end of the process, as blocks in host memory and in blob stores."""
