"""What a saved training program is made of."""
