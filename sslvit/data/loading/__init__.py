"""Which samples make up each batch, and the workers that load them."""
