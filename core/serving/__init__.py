"""An exported model at work: what it says of itself, its runtime, and the file of its scores."""
