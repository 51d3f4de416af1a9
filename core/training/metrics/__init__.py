"""What a job measures and shows while it trains."""
