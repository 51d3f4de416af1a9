"""Runs a split on Paddle's own brpc parameter servers."""
