"""Reads a model's weights, and puts them in the forms that the runners take."""
