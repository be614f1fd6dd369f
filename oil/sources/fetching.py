"""HTTP downloads into a cache, with retries, resumption, validation and an atomic rename."""

import re
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import requests
from filelock import FileLock

from fcformer_io.console import show_progress
from fcformer_io.errors import InputError

RETRY_DELAYS_SECONDS = (0.5, 2, 5, 15)
"""The delay before each retry. An attempt that makes progress resets the count of retries."""
TIMEOUT_SECONDS = 30
"""The connect and read timeout."""
_CHUNK_BYTES = 2**16
_RETRYABLE_STATUSES = {408, 429, 500, 502, 503, 504}
_NOT_FOUND_STATUSES = {403, 404, 410}  # Amazon S3 returns 403 for a missing file


class UnavailableFileError(InputError):
    """The file is missing or corrupt on the server."""


class _CorruptFileError(ValueError):
    """A completely downloaded file failed validation."""


class DownloadError(OSError):
    """A download failed permanently. It stops the build, which would otherwise produce an incomplete library."""

    def __init__(self, url: str, reason: object) -> None:
        super().__init__(
            f"Cannot download {url}: {reason}. Run the same command again to resume, "
            "or set `mirror`, or download the data manually and pass it as `coco`."
        )


class Fetcher:
    """Downloads files over one HTTP session, retrying and resuming interrupted transfers."""

    def __init__(self) -> None:
        self._session = requests.Session()
        # Range offsets must refer to the uncompressed file.
        self._session.headers["Accept-Encoding"] = "identity"

    def fetch[Result](
        self, url: str, file: Path, max_bytes: int, validate: Callable[[Path], Result], label: str = ""
    ) -> Result | None:
        """Download `url` to `file`, unless `file` exists.

        Args:
            max_bytes: The size above which the download fails.
            validate: Reads the downloaded file, and raises `ValueError` if its content is invalid.
            label: The title of the progress bar; empty for no bar.

        Returns:
            The result of `validate`, or None if `file` already existed.

        Raises:
            UnavailableFileError: The server lacks the file, or it still fails validation after the retries.
            DownloadError: The file exceeds `max_bytes`, or the transfer fails permanently.
        """
        if file.is_file():
            return None
        file.parent.mkdir(parents=True, exist_ok=True)
        partial_file = file.with_name(f"{file.name}.partial")
        with FileLock(file.with_name(f".{file.name}.lock")):
            failure_count = 0
            max_downloaded_bytes = 0
            while not file.is_file():
                try:
                    self._resume_download(url, partial_file, max_bytes, label)
                    result = _validate_or_remove(partial_file, validate)
                    partial_file.replace(file)
                    return result
                except InputError:
                    raise
                except (requests.RequestException, ValueError) as error:
                    if _get_file_size(partial_file) > max_downloaded_bytes:
                        max_downloaded_bytes = _get_file_size(partial_file)
                        failure_count = 0
                    if failure_count == len(RETRY_DELAYS_SECONDS):
                        if isinstance(error, _CorruptFileError):
                            raise UnavailableFileError(f"{url} is damaged on the server: {error}") from error
                        raise DownloadError(url, error) from error
                    time.sleep(RETRY_DELAYS_SECONDS[failure_count])
                    failure_count += 1
        return None  # another process downloaded it while this one waited for the lock

    def _resume_download(self, url: str, partial_file: Path, max_bytes: int, label: str) -> None:
        """Append the bytes of `url` that `partial_file` lacks, or rewrite it if the server ignores the range.

        A nonempty `label` shows a progress bar.

        Raises:
            UnavailableFileError: The server lacks the file.
            DownloadError: The file exceeds `max_bytes`, or the HTTP status is not retryable.
            requests.RequestException, ValueError: The failure is retryable. A wrong range also deletes `partial_file`.
        """
        offset = _get_file_size(partial_file)
        headers = {"Range": f"bytes={offset}-"} if offset else {}
        with self._session.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
            status = response.status_code
            if status == 416 and offset:
                return  # no bytes remain; validation detects a corrupt file
            if status in _NOT_FOUND_STATUSES:
                raise UnavailableFileError(f"{url} is not on the server (HTTP {status}).")
            if status in _RETRYABLE_STATUSES:
                response.raise_for_status()
            if status not in (200, 206):
                raise DownloadError(url, f"the server returned HTTP {status}")
            if status == 200:  # a server may ignore the range and send everything
                offset = 0
            if status == 206 and not re.match(rf"bytes {offset}-", response.headers.get("Content-Range", "")):
                partial_file.unlink(missing_ok=True)
                raise ValueError(f"the response's Content-Range does not start at the requested byte {offset}")
            total_bytes = offset + int(response.headers.get("Content-Length", 0))
            progress_bar = show_progress(label, total_bytes) if label else nullcontext(lambda byte_count: None)
            with partial_file.open("ab" if offset else "wb") as stream, progress_bar as advance:
                advance(offset)
                for chunk in response.iter_content(_CHUNK_BYTES):
                    if max(total_bytes, stream.tell() + len(chunk)) > max_bytes:
                        raise DownloadError(url, f"its size exceeds the limit of {max_bytes // 2**20:,} MiB")
                    stream.write(chunk)
                    advance(len(chunk))


def _validate_or_remove[Result](file: Path, validate: Callable[[Path], Result]) -> Result:
    """Return `validate(file)`. If that raises `ValueError`, delete `file` and raise `_CorruptFileError`."""
    try:
        return validate(file)
    except ValueError as error:
        file.unlink()
        raise _CorruptFileError(str(error)) from error


def _get_file_size(file: Path) -> int:
    """Return the size of `file` in bytes, or 0 if it does not exist."""
    return file.stat().st_size if file.exists() else 0
