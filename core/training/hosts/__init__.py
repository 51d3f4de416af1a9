"""Where roles live, and how they are called."""
