"""Sending Python objects over a socket, with their open files and without copying their arrays."""

import pickle
import socket
import struct
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.context import set_spawning_popen
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

_COUNTS = struct.Struct("II")  # of a message's parts and files
_BUFFER_BYTES = 1 << 20  # macOS gives a socket 8 KB
_files_received: list[int] = []  # with the message that is being decoded


class Message(NamedTuple):
    parts: list[memoryview]  # the pickle, then the memory of each array
    files: list[int]


def socket_pair() -> tuple[socket.socket, socket.socket]:
    ends = socket.socketpair()
    for end in ends:
        end.setblocking(True)  # whatever the process's default timeout
        with suppress(OSError):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
            end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
    return ends


def encode(content: Any) -> Message:
    """Pickle `content`. Classes of a script or notebook go by value: no worker can import them."""
    arrays: list[pickle.PickleBuffer] = []
    collector = _FileCollector()
    set_spawning_popen(collector)  # type: ignore[arg-type]
    try:
        pickled = cloudpickle.dumps(content, protocol=5, buffer_callback=arrays.append)
    finally:
        set_spawning_popen(None)
    return Message([memoryview(pickled), *(array.raw() for array in arrays)], collector.files)


def decode(message: Message) -> Any:
    if message.files:  # which only workers get, and they decode in one thread
        _files_received[:] = message.files
    return pickle.loads(message.parts[0], buffers=message.parts[1:])


def send(end: socket.socket, message: Message) -> None:
    parts, files = message
    sizes = struct.pack(f"{len(parts)}Q", *map(len, parts))
    end.sendall(_COUNTS.pack(len(parts), len(files)) + sizes)
    for file in files:
        socket.send_fds(end, [b"\0"], [file])
    for part in parts:
        end.sendall(part)


def receive(end: socket.socket) -> Message:
    """Read one message, or raise EOFError if the other end has closed."""
    part_count, file_count = _COUNTS.unpack(_read(end, _COUNTS.size))
    sizes = struct.unpack(f"{part_count}Q", _read(end, 8 * part_count))
    files = [file for _ in range(file_count) for file in socket.recv_fds(end, 1, 1)[1]]
    return Message([_read(end, size) for size in sizes], files)


def _read(end: socket.socket, size: int) -> memoryview:
    whole = rest = np.empty(size, np.uint8).data  # a bytearray would first be filled with zeros
    while rest:
        if not (count := end.recv_into(rest, len(rest), socket.MSG_WAITALL)):
            raise EOFError
        rest = rest[count:]
    return whole


class _HandedFile(NamedTuple):
    number: int

    def detach(self) -> int:
        return _files_received[self.number]


@dataclass
class _FileCollector:
    """A stand-in for the new process to which `multiprocessing.reduction.DupFd` hands a file."""

    files: list[int] = field(default_factory=list)
    DupFd = _HandedFile

    def duplicate_for_child(self, descriptor: int) -> int:
        self.files.append(descriptor)
        return len(self.files) - 1
