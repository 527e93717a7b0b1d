"""Detection: what is non-finite, and what is about to be."""
