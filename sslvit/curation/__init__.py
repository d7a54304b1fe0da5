"""Looks at a dataset through its features: what is wrong with it, and what is worth labelling."""
