"""Models on disk: checkpoints, name maps and other projects' layouts."""
