"""Embedding rows: where each lives, and how a step reaches and updates it."""
