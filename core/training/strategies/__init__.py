"""Trains a split: servers and trainers as plain objects, hosted in one process or on Ray."""
