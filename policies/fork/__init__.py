"""The fork: while a model reasons, a copy of it is made to write its tool call at once. After SPORK."""
