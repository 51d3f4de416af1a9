"""Runs a conversion beside its original, and judges how far apart they are."""
