"""Step review: the weak model's reads go out at once, and everything else waits for the strong model."""
