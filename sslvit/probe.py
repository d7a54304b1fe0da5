"""`accelerate launch -m sslvit.probe`."""

from sslvit.cli import main

if __name__ == "__main__":
    main("probe")
