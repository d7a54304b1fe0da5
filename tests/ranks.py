"""Real processes that talk over gloo, forked from one that has already imported torch."""

import gc
import multiprocessing
import os
import socket
import sys
import tempfile
import time
from pathlib import Path

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["sslvit.api", "sslvit.cli", "torch._dynamo", "pytest"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def settle(environment):
    """The first thing that a forked process does."""
    gc.freeze()  # or its collections would copy every page that holds an imported object
    multiprocessing.set_start_method(None, force=True)  # data workers start as in a script
    os.environ.update(environment)


def _main(words, environment, log, prelude):
    os.setpgrp()
    settle(environment)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    exec(prelude, {"rank": int(environment.get("RANK", 0))})
    from sslvit import cli

    sys.argv = ["sslvit", *words]
    cli.main()


class Ranks:
    """`sslvit WORDS` on `count` ranks. `prelude` is code that each runs first, given its `rank`."""

    def __init__(self, count, *words, prelude=""):
        self._folder = tempfile.TemporaryDirectory()
        self.log, self.processes = Path(self._folder.name) / "log", []
        self.log.touch()
        shared = dict(os.environ) | {"CUDA_VISIBLE_DEVICES": ""}
        if count > 1:
            shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
            shared |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
        for rank in range(count):
            own = {"RANK": str(rank), "LOCAL_RANK": str(rank)} if count > 1 else {}
            arguments = list(map(str, words)), shared | own, self.log, prelude
            self.processes.append(FORKS.Process(target=_main, args=arguments))
            self.processes[-1].start()

    def wait_for(self, condition):
        while not condition():
            assert all(process.is_alive() for process in self.processes), self.log.read_text()
            time.sleep(0.005)

    def end(self, *statuses):
        """Checks each rank's exit status, 0 by default, and returns all that they printed."""
        for process in self.processes:
            process.join(240)
            process.kill()
        said = self.log.read_text()
        self._folder.cleanup()
        found = [process.exitcode for process in self.processes]
        assert found == (list(statuses) or [0] * len(found)), said
        return said
