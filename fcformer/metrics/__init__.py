"""Re-ID metrics from features: the matching rule, CMC, mAP, confidence intervals, re-ranking and query expansion."""
