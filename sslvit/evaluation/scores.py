from sslvit.evaluation.metrics import summary as summary
