"""The gateway in front of MCP servers, where the proxy sees both the model and the tools."""
