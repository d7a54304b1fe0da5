"""What a run records about itself, and the warnings and verdict that follow from that.

The trainer reports to `monitor`, which sums steps in `meters`, embeds a sample in `online_eval`,
and writes both through `tracking`. `health` and `verdict` read those logs.
"""
