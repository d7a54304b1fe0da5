"""Augmentations: random crops on the workers, and colour changes on the device."""
