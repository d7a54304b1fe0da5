"""Files over http(s), object stores and the Hugging Face hub, with time-outs and retries.

No message quotes a library's error or a whole URL, because either may hold a token.
"""

import errno
import functools
import glob
import json
import os
import re
import time
from collections.abc import Callable
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit

import fsspec
from fsspec.callbacks import Callback, TqdmCallback
from tenacity import (
    RetryCallState,
    Retrying,
    retry_if_exception,
    stop_after_attempt,
    wait_random_exponential,
)

from sslvit.errors import InputError, RunError, require

T = TypeVar("T")

TIMEOUT = 60.0  # seconds without a byte
ATTEMPTS = 6
FIRST_WAIT = 2.0  # seconds, at most; it doubles with each attempt
LONGEST_WAIT = 120.0  # seconds, whatever a server's Retry-After asks for
_SECRETS = re.compile(r"(?<=://)([^/@]*|[^/:@]+:(?!\d+/)[^@]*)@|\?.*")  # not hf's name@revision
# WebDataset's, before an address or a tar. Any other is part of a password, a query or [::1].
_SEPARATOR = re.compile(r"::(?=\w+://|(?![^\[]*\])[^@:]*\.(?:tar|tgz))")
_PACKAGES = {"http": "aiohttp", "https": "aiohttp", "s3": "s3fs", "gs": "gcsfs", "az": "adlfs"}
_PACKAGES |= {"hf": "huggingface-hub"}
_STAMPS = ("ETag", "Last-Modified", "LastModified", "blob_id")
_DISK_ERRORS = errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG
_unsigned: set[str] = set()  # buckets


class Missing(InputError):
    """A file is absent or access to it is refused: S3 does not tell those apart."""


class _WrongSize(OSError):
    pass


def is_url(location: str) -> bool:
    return "://" in location


def is_pattern(url: str) -> bool:
    return glob.has_magic(urlsplit(redact(url)).path)


def split(locations: str) -> list[str]:
    """Split `a.tar::b.tar` into its locations."""
    return _SEPARATOR.split(locations) if is_url(locations) else locations.split("::")


def redact(location: str) -> str:
    """Return the location without any password or query."""
    return "::".join(_SECRETS.sub("", part) if is_url(part) else part for part in split(location))


def has_suffix(location: str, suffixes: tuple[str, ...]) -> bool:
    """Return whether its path ends in one of them, or else a query such as `?file=a.tar`."""
    return any(name.lower().endswith(suffixes) for name in (redact(location), location))


def folder_of(location: str) -> str:
    """Return the parent folder, with any query of a URL kept, as `join` takes it."""
    if not is_url(location):
        return str(Path(location).parent)
    path, mark, query = location.partition("?")
    return path.rpartition("/")[0] + mark + query


def name_of(location: str) -> str:
    return redact(location).rpartition("/")[2]


def join(folder: str, name: str) -> str:
    if is_url(name):
        return name
    path, mark, query = folder.partition("?") if is_url(folder) else (folder, "", "")
    return f"{path.rstrip('/')}/{name}{mark}{query}"


def describe(url: str) -> tuple[int | None, str]:
    """Return the file's size and a text that changes with it, each if the server gives one."""
    info = _attempt(url, lambda system: system.info(url))
    stamps = [info.get(key) for key in _STAMPS] + ([info["etag"]] if "etag" in info else [])
    return info.get("size"), repr(stamps) if any(stamps) else ""


def read_json(url: str) -> object:
    """Return the file's JSON, or None if it is missing or holds something else."""
    try:
        return json.loads(_attempt(url, lambda system: system.cat_file(url)))
    except (Missing, ValueError):
        return None


def expand(pattern: str) -> list[str]:
    """Return the URLs that match. Any query goes with the listing's request and each match."""
    if not is_pattern(pattern):
        return [pattern]
    path, mark, query = pattern.partition("?") if pattern.startswith("http") else (pattern, "", "")
    scheme = path.partition("://")[0]
    matches = _attempt(pattern, lambda system: system.glob(path))
    return sorted((url if is_url(url) else f"{scheme}://{url}") + mark + query for url in matches)


def download(url: str, path: Path, size: int | None, room: int) -> None:
    """Download to `path`, checking any known `size`. The cache's capacity `room` bounds it."""

    class Limit(Callback):
        def call(self, *_: object, **__: object) -> None:
            if size is not None and self.value > size:
                raise _WrongSize(f"it has more than the {size:,} bytes it had when indexed")
            if self.value > room:
                raise InputError(f"{redact(url)} is larger than the cache. Raise SSLVIT_CACHE_GB.")

    def get(system: Any) -> None:
        # Given a callback that it does not know, the hub's reads one small range after another.
        watch = TqdmCallback({"disable": True}) if url.startswith("hf:") else Limit()
        system.get_file(url, str(path), callback=watch)
        if size not in (None, got := path.stat().st_size):
            raise _WrongSize(f"it has {got:,} bytes, but had {size:,} when indexed")

    _attempt(url, get)


def _attempt(url: str, action: Callable[[Any], T]) -> T:
    """Run `action` on the URL's file system, with retries, and explain any failure."""
    system = _file_system(url)

    def act() -> T:
        try:
            return action(system)
        except Exception as error:
            if type(_origin(error)).__name__ != "NoCredentialsError":
                raise
        _unsigned.add(_bucket(url))  # a public bucket needs none, if the request is not signed
        return action(_file_system(url))

    retrying = Retrying(
        retry=retry_if_exception(_is_transient),
        stop=stop_after_attempt(ATTEMPTS),
        wait=_backoff,
        reraise=True,
    )
    try:
        return retrying(act)
    except InputError:
        raise
    except Exception as error:  # each file system has errors of its own
        if _is_disk_error(error):
            raise  # for the cache to explain
        if _is_refused(error):
            raise Missing(
                f"{redact(url)} is missing, or access to it is refused ({_cause(error)}). "
                "Check the address and your credentials."
            ) from None
        raise RunError(
            f"Could not fetch {redact(url)} in {ATTEMPTS} attempts: {_cause(error)}. "
            "Run the command again once that is fixed."
        ) from None


def _is_transient(error: BaseException) -> bool:
    lasting = isinstance(error, InputError) or _is_refused(error) or _is_disk_error(error)
    return isinstance(error, Exception) and not lasting


def _is_disk_error(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in _DISK_ERRORS


def _backoff(state: RetryCallState) -> float:
    """Return the seconds to wait. The random part keeps workers from all retrying at once."""
    error = state.outcome.exception() if state.outcome else None
    asked = _retry_after(error) if error else 0.0
    return min(asked, LONGEST_WAIT) + wait_random_exponential(FIRST_WAIT)(state)


def _retry_after(error: BaseException) -> float:
    """Return the seconds that the server asks us to wait, as a number or as a date."""
    origin = error if hasattr(error, "response") else error.__cause__ or error  # it may be wrapped
    response = getattr(origin, "response", origin)
    if isinstance(response, dict):  # S3's
        headers = response.get("ResponseMetadata", {}).get("HTTPHeaders")
    else:
        headers = getattr(response, "headers", None)
    asked = (headers or {}).get("retry-after", "").strip()
    if asked.isdecimal():
        return float(asked)
    try:
        return max(parsedate_to_datetime(asked).timestamp() - time.time(), 0.0)
    except (ValueError, OverflowError):
        return 0.0


def _file_system(url: str) -> Any:
    scheme = url.partition("://")[0]
    require(
        scheme in _PACKAGES, f"Cannot read {redact(url)}. Use {', '.join(_PACKAGES)} or a path."
    )
    try:
        if scheme == "s3":
            return fsspec.filesystem(
                "s3",
                anon=_bucket(url) in _unsigned,
                max_concurrency=1,  # otherwise a download holds ten parts of 50 MB in memory
                config_kwargs={"connect_timeout": TIMEOUT, "read_timeout": TIMEOUT},
                use_listings_cache=False,
            )
        if scheme in ("http", "https"):
            return _http(os.getpid(), TIMEOUT, url.partition("?")[2] if is_pattern(url) else "")
        return fsspec.filesystem(scheme)
    except ImportError:
        package = _PACKAGES[scheme]
        raise InputError(f"Reading {scheme} needs another package: pip install {package}") from None
    except ValueError:  # adlfs, when it knows of no account
        raise InputError(f"Set the account and credentials for {redact(url)} first.") from None


@functools.lru_cache
def _http(process: int, timeout: float, listing_query: str) -> Any:
    """Return a file system for each `process`, since connections do not survive a fork."""
    from aiohttp import ClientTimeout
    from fsspec.implementations.http import HTTPFileSystem
    from yarl import URL

    class Verbatim(HTTPFileSystem):
        """Sends a URL as it is: aiohttp would turn `%2F` into `/`, and break its signature."""

        cachable = False

        def encode_url(self, url: str) -> URL:
            url += f"?{listing_query}" if listing_query and "?" not in url else ""
            return URL(quote(url, safe="%:/?#[]@!$&'()*+,;="), encoded=True)

    limits = ClientTimeout(sock_connect=timeout, sock_read=timeout)
    return Verbatim(
        client_kwargs={"timeout": limits, "trust_env": True, "requote_redirect_url": False}
    )


def _bucket(url: str) -> str:
    return url.split("/")[2]


def _origin(error: BaseException) -> BaseException:
    """Return the real error: fsspec reports any failure to describe a URL as a missing file."""
    return (error.__cause__ or error) if isinstance(error, FileNotFoundError) else error


def _status(error: BaseException) -> int | None:
    response = getattr(_origin(error), "response", None)
    if isinstance(response, dict):  # S3's
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return getattr(_origin(error), "status", None) or getattr(response, "status_code", None)


def _is_refused(error: BaseException) -> bool:
    if status := _status(error):
        return 400 <= status < 500 and status not in (408, 429)
    return isinstance(_origin(error), FileNotFoundError | PermissionError)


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
