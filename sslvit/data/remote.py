"""Files over http(s), S3 and the Hugging Face hub, with time-outs and retries.

No message quotes a library's error or a whole URL, because either may hold a token.
"""

import glob
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import fsspec
from fsspec.callbacks import Callback
from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_random_exponential

from sslvit.errors import InputError, RunError, require

T = TypeVar("T")

TIMEOUT = 60.0  # seconds without a byte
ATTEMPTS = 6
FIRST_WAIT = 2.0  # seconds, at most; it doubles with each attempt
_SECRETS = re.compile(r"(?<=://)([^/@]*|[^/:@]+:(?!\d+/)[^@]*)@|\?.*")  # not hf's name@revision
_SCHEMES = ("http", "https", "s3", "hf")


class Missing(InputError):
    """Not there, or not for us: S3 does not tell those apart."""


class _WrongSize(OSError):
    pass


def is_url(location: str) -> bool:
    return "://" in location


def redact(location: str) -> str:
    """Without a password or a query."""
    return _SECRETS.sub("", location) if is_url(location) else location


def join(folder: str, name: str) -> str:
    if is_url(name):
        return name
    path, mark, query = folder.partition("?") if is_url(folder) else (folder, "", "")
    return f"{path.rstrip('/')}/{name}{mark}{query}"


def describe(url: str) -> tuple[int, str]:
    """The file's size, and something that changes when it does."""
    info = _attempt(url, lambda system: system.info(url))
    require(info.get("size") is not None, f"The server does not give the size of {redact(url)}.")
    stamps = [info.get(key) for key in ("ETag", "Last-Modified", "LastModified", "blob_id")]
    return info["size"], repr(stamps)


def read(url: str) -> bytes:
    return _attempt(url, lambda system: system.cat_file(url))


def expand(pattern: str) -> list[str]:
    if not glob.has_magic(redact(pattern)):
        return [pattern]
    found = _attempt(pattern, lambda system: map(system.unstrip_protocol, system.glob(pattern)))
    return sorted(found)


def download(url: str, path: Path, size: int | None) -> None:
    class Limit(Callback):
        def call(self, *_: object, **__: object) -> None:
            if size is not None and self.value > size:
                raise _WrongSize(f"it has more than the {size:,} bytes it had when indexed")

    def get(system: Any) -> None:
        system.get_file(url, str(path), callback=Limit())
        if size not in (None, got := path.stat().st_size):
            raise _WrongSize(f"it has {got:,} bytes, but had {size:,} when indexed")

    _attempt(url, get)


def _attempt(url: str, action: Callable[[Any], T]) -> T:
    system = _file_system(url)
    retrying = Retrying(
        retry=retry_if_exception(
            lambda error: isinstance(error, Exception) and not _refused(error)
        ),
        stop=stop_after_attempt(ATTEMPTS),
        wait=wait_random_exponential(FIRST_WAIT),
        reraise=True,
    )
    try:
        return retrying(action, system)
    except Exception as error:  # each file system has errors of its own
        if _refused(error):
            raise Missing(
                f"{redact(url)} is missing, or access to it is refused ({_cause(error)}). "
                "Check the address and your credentials."
            ) from None
        raise RunError(
            f"Could not fetch {redact(url)} in {ATTEMPTS} attempts: {_cause(error)}. "
            "Run the command again once that is mended."
        ) from None


def _file_system(url: str) -> Any:
    scheme = url.partition("://")[0]
    require(scheme in _SCHEMES, f"Cannot read {redact(url)}. Use {', '.join(_SCHEMES)} or a path.")
    try:
        if scheme == "s3":
            limits = {"connect_timeout": TIMEOUT, "read_timeout": TIMEOUT}
            return fsspec.filesystem("s3", config_kwargs=limits, use_listings_cache=False)
        if scheme == "hf":
            return fsspec.filesystem("hf")
        from aiohttp import ClientTimeout

        timeout = ClientTimeout(sock_connect=TIMEOUT, sock_read=TIMEOUT)
        return fsspec.filesystem(scheme, client_kwargs={"timeout": timeout, "trust_env": True})
    except ImportError:
        package = "s3fs" if scheme == "s3" else "aiohttp"
        raise InputError(f"Reading {scheme} needs another package: pip install {package}") from None


def _origin(error: BaseException) -> BaseException:
    """fsspec reports any failure to describe a URL as a missing file."""
    return (error.__cause__ or error) if isinstance(error, FileNotFoundError) else error


def _status(error: BaseException) -> int | None:
    response = getattr(_origin(error), "response", None)
    if isinstance(response, dict):  # S3's
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return getattr(_origin(error), "status", None) or getattr(response, "status_code", None)


def _refused(error: BaseException) -> bool:
    if status := _status(error):
        return 400 <= status < 500 and status not in (408, 429)
    origin = _origin(error)
    no_keys = type(origin).__name__ == "NoCredentialsError"
    return no_keys or isinstance(origin, FileNotFoundError | PermissionError)


def _cause(error: BaseException) -> str:
    origin = _origin(error)
    if isinstance(origin, _WrongSize):
        return str(origin)
    if isinstance(origin, TimeoutError):
        return f"the server sent nothing for {TIMEOUT:g} seconds"
    if isinstance(origin, OSError) and origin.errno and origin.errno > 0:
        return os.strerror(origin.errno)
    if "Payload" in type(origin).__name__:
        return "the server cut the body short"
    return f"HTTP status {_status(error)}" if _status(error) else type(origin).__name__
