"""A federation whose server and clients each run their own command, and mask their updates."""
