"""`agentspec bench EPISODES`: a config on the user's own traffic, with real models."""
