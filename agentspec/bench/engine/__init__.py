"""`agentspec bench engine`: the local engine beside its peers, and beside itself with one thing changed."""
