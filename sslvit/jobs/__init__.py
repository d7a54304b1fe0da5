"""`sslvit fit`, `adapt` and `distill`: train within a budget, and test the result on labels."""
