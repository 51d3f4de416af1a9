"""Programs in memory, the same for both of Paddle's formats."""
