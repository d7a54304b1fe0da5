"""`sslvit pack`: from a folder of images to WebDataset shards."""
