"""`sslvit fit`: fine-tunes on the labels within a budget, and tests the result against a probe."""
