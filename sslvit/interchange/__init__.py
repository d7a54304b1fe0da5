"""Loads models from other libraries' formats, and exports models to them."""
