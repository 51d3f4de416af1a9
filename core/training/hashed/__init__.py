"""Hash tables: rows under 64-bit keys, as servers and a single process both keep them."""
