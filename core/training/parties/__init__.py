"""One party's own command: its connections to the others, matched rows, and its side of a step."""
