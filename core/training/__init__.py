"""Runs a job: one driver steps a strategy, whose roles live on a host."""
