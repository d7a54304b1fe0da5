"""`accelerate launch -m sslvit.knn`."""

from sslvit.cli import main

if __name__ == "__main__":
    main("knn")
