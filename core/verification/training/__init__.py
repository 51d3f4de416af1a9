"""Holds a converted training program to its original, step by step."""
