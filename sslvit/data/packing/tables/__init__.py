"""Labels and groups from a table: reading it, choosing its columns, and what its cells mean."""
