"""`accelerate launch -m sslvit.finetune`."""

from sslvit.cli import main

if __name__ == "__main__":
    main("finetune")
