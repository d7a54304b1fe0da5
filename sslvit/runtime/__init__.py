"""The machine and the process: configs, console, ranks, hardware, seeds and storage."""
