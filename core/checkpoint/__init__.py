"""Saved state: checkpoints and their history, files of parameters, and where each came from."""
