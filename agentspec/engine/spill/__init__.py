"""KV that outlives eviction and the process, as blocks on shelves."""
