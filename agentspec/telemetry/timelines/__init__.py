"""Keeps a timeline of each request in the store, and finds them again for the dashboard."""
