"""`accelerate launch -m sslvit.pretrain`."""

from sslvit.cli import main

if __name__ == "__main__":
    main("pretrain")
