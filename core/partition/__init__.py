"""Splitting a training program between trainers and parameter servers."""
