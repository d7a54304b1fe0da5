"""`python -m sslvit`."""

from sslvit.cli import main

if __name__ == "__main__":
    main()
