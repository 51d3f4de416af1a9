"""Parties that hold different columns of the same samples: `--party`."""
