"""Evidence that a model is right, and that the backends agree."""
