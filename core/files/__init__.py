"""Files on disk: bounded reading, atomic and durable output, locks, and what may be replaced."""
