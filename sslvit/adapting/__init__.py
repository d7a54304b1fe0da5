"""`sslvit adapt` and `sslvit distill`: from images and a time budget to a model, with proof."""
