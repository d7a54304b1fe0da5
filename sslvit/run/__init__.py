"""A whole run: its config, its assembly, the run itself, its monitoring and its report."""
