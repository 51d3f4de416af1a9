"""Federated averaging: rounds in which some clients train alone, and may drop out."""
