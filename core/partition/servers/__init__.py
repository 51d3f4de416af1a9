"""Trainers and parameter servers, where the servers run the program's own update."""
