"""One HTML page about a run, drawn from its folder alone."""
