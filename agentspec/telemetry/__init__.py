"""What speculation cost and saved: traces, metrics, the ledger, and the figures that are shown from it."""
