"""The outputs of a frozen model: how it reads a dataset, the feature cache, and neighbours."""
