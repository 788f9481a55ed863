"""Held-out loss, instruction tuning, judges and their statistics."""
