"""Maps from time to noise level, and their transforms."""
