"""Cuts a trainer's program between several roles: stages, or parties with different columns."""
