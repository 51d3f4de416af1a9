"""Paddle's files, in and out."""
