"""Worker processes, for loading, packing and indexing.

Each has one socket to its parent, and ends as soon as that closes. They share no memory, semaphore
or temporary file, so a kill leaves nothing behind. torch's DataLoader and joblib's pool do, and a
DataLoader also waits for ever if a worker cannot open another file.

They are forked where `multiprocessing` would fork. Elsewhere they are spawned, without running the
user's script again, and are kept for the next use, because importing torch takes seconds.
"""

import atexit
import gc
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NoReturn

from sslvit.errors import InputError, RunError
from sslvit.runtime import faults, interrupts, messages

_IDLE_SECONDS = 300  # after which spawned workers give their memory back
_SPAWNED = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as w; w._serve(sys.argv[1])"


def are_forked() -> bool:
    """Return whether `multiprocessing` forks here, without fixing its start method."""
    chosen = multiprocessing.get_start_method(allow_none=True)
    method = multiprocessing.get_start_method()
    multiprocessing.set_start_method(chosen, force=True)
    return method == "fork"


def idle() -> int:
    """Count the spawned workers that wait for their next use."""
    return len(_idle)


@dataclass(frozen=True)
class Pool:
    """Workers that all apply one function."""

    members: list["_Worker"]

    def map(
        self, items: Iterable[Any], ahead: int, then: Callable[[Any], Any] = lambda result: result
    ) -> Iterator[Any]:
        """Yield the function's results in order. The workers take the items in turn.

        Args:
            ahead: How many items each worker may have been given, beyond those that were yielded.
            then: Applied to each result when it arrives, in a background thread.
        """
        pending = deque[Future[Any]]()
        for number, item in enumerate(items):
            full = len(pending) == ahead * len(self.members)
            oldest = [_wait_for(pending.popleft())] if full else []
            pending.append(self.members[number % len(self.members)].submit(item, then))
            yield from oldest
        while pending:
            yield _wait_for(pending.popleft())


def _wait_for(future: Future[Any]) -> Any:
    while not future.done():  # an endless wait would miss a signal that reached another thread
        wait([future], timeout=1)
    return future.result()


@contextmanager
def pool(function: Callable[[Any], Any], count: int) -> Iterator[Pool]:
    """Start `count` workers, or as many as the limit on open files allows.

    An error or a signal inside the block kills them, so that none goes on writing.
    """
    members: list[_Worker] = []
    forked, reusable = are_forked(), False
    try:
        # A worker that is half started could not be ended, and would not yet ignore the signals.
        with interrupts.signals_postponed(blocked_in_children=interrupts.STOP_SIGNALS):
            members += [] if forked else _take_idle(count)
            try:
                for _ in range(faults.room_for_workers(count - len(members))):
                    members.append(_Worker(function if forked else None))
            except OSError as error:
                raise faults.worker_start_error(error) from None
        if not forked:
            message = messages.encode(_Task(function))
            for worker in members:
                worker.send(message)
        yield Pool(members)
        reusable = not forked
    finally:
        with interrupts.signals_postponed():
            (_keep_idle if reusable else _kill)(members)


def _environment() -> dict[str, str]:
    return os.environ | {"OMP_NUM_THREADS": "1"}


@dataclass(frozen=True)
class _Task:
    """A message that tells a spawned worker what to do with the items that follow."""

    function: Callable[[Any], Any] | None
    environment: dict[str, str] = field(default_factory=_environment)


class _Worker:
    """The parent's side of one worker."""

    def __init__(self, function: Callable[[Any], Any] | None) -> None:
        """Fork a worker that applies `function`, or spawn one if that is None."""
        self.started, self.import_paths = time.time(), _import_paths()
        self.expiry: threading.Timer | None = None
        self._expected = SimpleQueue[tuple[Future[Any], Callable[[Any], Any]] | None]()
        self._receiver = threading.Thread(target=self._receive_all, daemon=True)
        self.socket, theirs = messages.socket_pair()
        _running.add(self)  # before the fork, which closes this end too
        try:
            self.pid = _fork(theirs, function) if function else _spawn(theirs)
        except BaseException:
            _running.remove(self)
            self.socket.close()
            raise
        finally:
            theirs.close()

    def send(self, message: messages.Message) -> None:
        with suppress(ConnectionError):  # if it has died, the next result says so
            messages.send(self.socket, message)

    def submit(self, item: Any, then: Callable[[Any], Any]) -> Future[Any]:
        if not self._receiver.ident:  # only now, so that its siblings are forked without it
            self._receiver.start()
        self.send(messages.encode(item))
        self._expected.put((future := Future[Any](), then))
        return future

    def _receive_all(self) -> None:
        while expected := self._expected.get():
            future, then = expected
            try:
                future.set_result(then(self._receive()))
            except Exception as error:
                future.set_exception(error)
            del expected, future  # or the last result would be kept in memory

    def _receive(self) -> Any:
        try:
            message = messages.receive(self.socket)
        except (EOFError, ConnectionError):
            raise faults.WorkerDied(f"worker {self.pid} ended without an answer") from None
        result, error = messages.decode(message)
        if error:
            raise error
        return result

    def is_alive(self) -> bool:
        # The socket tells. Asking the system would free the worker's id for another process.
        try:
            return bool(self.socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
        except OSError as error:
            return isinstance(error, BlockingIOError)

    def close(self) -> None:
        """Free the worker's socket, thread and process id, once it has been killed."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self._expected.put(None)
        if self._receiver.is_alive():
            self._receiver.join()
        self.socket.close()
        with suppress(ChildProcessError):
            os.waitpid(self.pid, 0)


_running: set[_Worker] = set()
_idle: list[_Worker] = []


def _disown_workers() -> None:
    """Close a forked process's copies of the sockets, which would keep the workers from ending."""
    while _running:
        _running.pop().socket.close()
    _idle.clear()


def _kill(members: Iterable[_Worker]) -> None:
    ours = _running & set(members)  # the id of one that has ended may be another process's by now
    _running.difference_update(ours)
    for worker in ours:
        with suppress(ProcessLookupError):
            os.kill(worker.pid, signal.SIGKILL)
    for worker in ours:
        worker.close()


os.register_at_fork(after_in_child=_disown_workers)
atexit.register(_kill, _running)


def _keep_idle(members: list[_Worker]) -> None:
    finished = messages.encode(_Task(None))  # so that they close the function's files
    for worker in members:
        worker.send(finished)
        worker.expiry = threading.Timer(_IDLE_SECONDS, _expire, [worker])
        worker.expiry.daemon = True
        _idle.append(worker)
        worker.expiry.start()


def _expire(worker: _Worker) -> None:
    if _claim(worker):
        _kill([worker])


def _claim(worker: _Worker) -> bool:
    """Take a worker off the idle list, and return whether this thread was the one to do so."""
    try:
        _idle.remove(worker)
    except ValueError:
        return False
    assert worker.expiry
    worker.expiry.cancel()
    return True


def _take_idle(count: int) -> list[_Worker]:
    """Claim up to `count` idle workers. Kill those with stale code, as after a notebook's edit."""
    taken: list[_Worker] = []
    edited = _last_edit() if _idle else 0
    for worker in list(_idle):
        if len(taken) < count and _claim(worker):
            current = worker.import_paths == _import_paths() and worker.started > edited
            if current and worker.is_alive():
                taken.append(worker)
            else:
                _kill([worker])
    return taken


def _import_paths() -> list[str]:
    return [str(Path.cwd()), *map(str, sys.path)]


def _last_edit() -> float:
    """Return the latest modification time among the files of the imported modules."""
    newest = 0.0
    for module in list(sys.modules.values()):
        with suppress(OSError, KeyError, TypeError):  # `getattr` would wake lazy modules
            newest = max(newest, Path(vars(module)["__file__"]).stat().st_mtime)
    return newest


def _fork(end: socket.socket, function: Callable[[Any], Any]) -> int:
    _flush_output()
    if pid := os.fork():
        return pid
    gc.freeze()  # or a collection would copy the parent's pages, and free its CUDA tensors
    _serve(end.detach(), function)


def _spawn(end: socket.socket) -> int:
    end.set_inheritable(True)
    command = [sys.executable, "-X", f"utf8={sys.flags.utf8_mode}", "-c", _SPAWNED]
    arguments = [*command, str(end.fileno()), *map(str, sys.path)]
    return os.posix_spawn(sys.executable, arguments, _environment())


def _serve(descriptor: int | str, function: Callable[[Any], Any] | None = None) -> NoReturn:
    """Run a worker until it exits. A fork that returned would run its parent's code."""
    try:
        # A signal to the whole job reaches workers too, and their death would break the last save.
        for number in interrupts.STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        end, inbox = socket.socket(fileno=int(descriptor)), SimpleQueue[messages.Message]()
        end.set_inheritable(False)
        threading.Thread(target=_listen, args=(end, inbox), daemon=True).start()
        _process_items(end, inbox, function)
    except ConnectionError:  # the parent has gone
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _listen(end: socket.socket, inbox: SimpleQueue[messages.Message]) -> None:
    """Queue the parent's messages, and exit once it has gone, even in the middle of an item."""
    try:
        while True:
            inbox.put(messages.receive(end))
    finally:
        os._exit(0)


def _process_items(
    end: socket.socket, inbox: SimpleQueue[messages.Message], function: Callable[[Any], Any] | None
) -> NoReturn:
    while True:
        try:
            if isinstance(item := messages.decode(inbox.get()), _Task):
                function = item.function
                for name in os.environ.keys() - item.environment.keys():
                    del os.environ[name]
                os.environ.update(item.environment)
                continue
            assert function
            if (torch := sys.modules.get("torch")) and torch.get_num_threads() > 1:
                torch.set_num_threads(1)  # a fork would wait for its parent's threads
            reply = messages.encode((function(item), None))
        except Exception as error:
            reply = _encode_error(error)
        _flush_output()
        messages.send(end, reply)


def _encode_error(error: Exception) -> messages.Message:
    report = "In a worker:\n" + "".join(traceback.format_exception(error))
    if not isinstance(error, InputError | RunError):
        error.add_note(report)
    try:
        messages.decode(reply := messages.encode((None, error)))
    except Exception:  # not every exception can be pickled
        return messages.encode((None, RuntimeError(report)))
    return reply


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, ValueError, OSError):  # it may be missing or closed
            stream.flush()
