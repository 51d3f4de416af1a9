"""Stages and parties, which take the place of a trainer and hand each other tensors."""
