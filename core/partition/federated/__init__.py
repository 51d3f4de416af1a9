"""A split whose trainers are clients: they train alone, and the servers average them."""
