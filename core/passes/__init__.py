"""Passes: each takes a program and changes it, as a plan or an option says."""
