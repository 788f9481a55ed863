"""Other projects' models and files. Only this package may import torch or transformers."""
