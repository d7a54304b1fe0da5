"""`sslvit adapt`: from images and a time budget to a model, and the proof of its worth."""
