"""Packs images and their labels into WebDataset shards, for `sslvit pack`."""
