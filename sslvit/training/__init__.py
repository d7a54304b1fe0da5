"""The training loop that all objectives share, with its optimizer and checkpoints."""
