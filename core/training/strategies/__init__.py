"""What one step or round does with the roles. Each mode of training is one module here."""
