"""`sslvit adapt` and `sslvit distill`: train within a budget, and test the result on labels."""
