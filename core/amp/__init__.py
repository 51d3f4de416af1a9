"""Mixed precision: a plan decides and gives reasons, and other passes carry it out."""
