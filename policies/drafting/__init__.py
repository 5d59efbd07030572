"""The flow that step review and the cascade share: a weak model drafts, and a strong one has the last word."""
