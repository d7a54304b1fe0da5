"""What a run records about itself, and the warnings and verdict that follow from that."""
