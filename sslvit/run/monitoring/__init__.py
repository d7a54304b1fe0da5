"""What a run records about itself, and the warnings and verdict that follow from that.

`monitor` is what the trainer reports to. It sums steps in `meters`, embeds a sample in `checks`,
and writes both through `tracking`. `health` and `verdict` read those logs.
"""
