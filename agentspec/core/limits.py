"""The most that one request or reply may be. Each is far above real use; docs/production.md states them."""

HEAD_BYTES = 2**18
HEAD_SECONDS = 120
BODY_BYTES = 64 * 2**20
BODY_SECONDS = 300
NESTING = 200
"""That of the quick JSON parser, which cannot be changed."""
MESSAGES = 100_000
TOOLS = 2048
CHOICES = 2048
SCHEMA_BYTES = 2**20
UPSTREAM_EVENT_BYTES = 64 * 2**20
OPEN_REQUESTS = 4096
