"""Connects the prefetcher to an agent: through the decorator, an agent framework or MCP."""
