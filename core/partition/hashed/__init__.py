"""What makes a table a hash table, as a saved program tells it."""
