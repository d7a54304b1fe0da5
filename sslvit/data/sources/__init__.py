"""Every kind of dataset as numbered samples: folders, shards and streams, here or remote."""
