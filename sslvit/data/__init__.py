"""From files on disk to batches. Knows no model and no objective."""
