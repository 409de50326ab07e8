"""Copies remote files to this machine, since compute nodes may be offline."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from fairl_steps.core.errors import UserError
from fairl_steps.core.files import hash_file, hash_value, read_json_or, write_json
from fairl_steps.core.progress import say, warn

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

VERSION_MARKS = ("ETag", "etag", "LastModified", "Last-Modified", "mtime")


def without_secrets(path: str) -> str:
    """A URL without its credentials and query, which may hold a signature."""
    return re.sub(r"(?<=://)[^/@]*@|\?.*", "", path) if "://" in path else path


def _copy(system: "AbstractFileSystem", name: str, folder: Path) -> Path:
    """A file that its server says is unchanged is copied once. Each version has a folder, as jobs may be queued."""
    info, base = system.info(name), Path(urlsplit(name).path).name
    marks = [str(info[mark]) for mark in VERSION_MARKS if mark in info]
    copy = folder / hash_value([name, info["size"], marks])[:16] / base
    if not (marks and copy.exists()):
        say(f"downloading {without_secrets(name)}")
        folder.mkdir(parents=True, exist_ok=True)
        system.get_file(name, str(partial := folder / f".{os.getpid()}"))
        copy = copy if marks else folder / hash_file(partial)[:16] / base
        copy.parent.mkdir(exist_ok=True)
        partial.replace(copy)
    return copy


def _copies(url: str, folder: Path, **options: object) -> list[Path]:
    import fsspec

    system, pattern = fsspec.url_to_fs(url, **options)
    system.invalidate_cache()
    # In an HTTP address '?' begins the query, and is no wildcard.
    names = sorted(system.glob(pattern)) if "*" in urlsplit(url).path else [pattern]
    return [_copy(system, name, folder) for name in names]


def _copies_with_or_without_credentials(url: str, folder: Path) -> list[Path]:
    try:
        return _copies(url, folder)
    except Exception as error:
        if type(error).__name__ != "NoCredentialsError":
            raise
    try:
        return _copies(url, folder, anon=True)  # A public bucket needs none.
    except PermissionError:
        fix = "Run `aws configure`, or export AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        raise UserError(f"{without_secrets(url)} is not public, and there are no AWS credentials here. {fix}") from None


def _is_gone(error: Exception) -> bool:
    """fsspec also reports an HTTP server that is down as a missing file, with the true error as its cause."""
    cause = error.__cause__
    is_http_failure = type(cause).__module__.startswith("aiohttp") and getattr(cause, "status", None) not in (404, 410)
    return isinstance(error, FileNotFoundError) and not is_http_failure and not isinstance(cause, TimeoutError)


def download(url: str, downloads: Path) -> list[Path]:
    """While a server cannot be reached, its last copies are used."""
    folder, shown = downloads / hash_value(url)[:16], without_secrets(url)
    try:
        copies = _copies_with_or_without_credentials(url, folder)
    except UserError:
        raise
    except ImportError as error:
        raise UserError(f"{shown} needs a package that is not installed: {error}") from None
    except Exception as error:  # Each file system has its own errors, whose text may hold the URL's secrets.
        if _is_gone(error):
            raise UserError(f"{shown} does not exist. Check the address.") from None
        fix = "Check your credentials." if isinstance(error, PermissionError) else "Check the address."
        if not (earlier := read_json_or(folder / "last.json", None)):
            raise UserError(f"{shown} cannot be read ({type(error).__name__}). {fix}") from None
        warn(f"{shown} cannot be read ({type(error).__name__}), so its last copy is used.")
        return [folder / name for name in earlier]
    write_json(folder / "last.json", [str(copy.relative_to(folder)) for copy in copies])
    return copies
