"""What a saved training program is made of, and its learning rate."""
