"""Other layouts of the same weights."""
