"""The one training loop, and what a run keeps on disk."""
