"""`python -m sslvit`, and the `sslvit` command."""

import signal


def main() -> None:
    # Before and after the command's own handler, Ctrl-C then ends it without a traceback.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    from sslvit import cli

    cli.main()


if __name__ == "__main__":
    main()
