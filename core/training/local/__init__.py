"""The back end for a program that is not split."""
