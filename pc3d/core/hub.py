"""Safetensors files on the Hugging Face Hub. This is the only module that opens a network connection."""

import hashlib
import io
import logging
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any
from urllib.parse import quote, unquote

from pc3d.core.download_progress import download_progress
from pc3d.core.errors import InputError
from pc3d.core.files import AnyPath
from pc3d.core.model_cache import find_cached_file, get_cache_directory, get_writable_cache_path
from pc3d.core.model_header import SUFFIX, read_safetensors_metadata
from pc3d.core.progress import ProgressCallback

log = logging.getLogger(__name__)

_MAX_TIMEOUT_SECONDS = 2_000_000  # poll() overflows at 2**31 ms
_DEFAULT_FILE_NAME = f"model{SUFFIX}"
# Conversion to a Path collapses "//". The "/resolve/" form is that of the hub's own URLs.
_ADDRESS_PATTERN = re.compile(
    r"hf://?(?P<repository>\w[\w.-]*/\w[\w.-]*)"
    r"(?:(?:@|/resolve/)(?P<revision>refs/pr/\d+|\w[\w.%+-]*))?(?P<file_name>(?:/\w[\w.,=+ -]*)*)/?",
    re.ASCII,
)


@dataclass(frozen=True)
class HubFile:
    """A safetensors file in a repository. Without a `file_name`, it is the repository's only or default model."""

    repository: str
    revision: str = "main"
    file_name: str | None = None

    @classmethod
    def parse_address(cls, address: AnyPath) -> HubFile | None:
        """Parse `hf://owner/repository[@revision][/file]`. Return None if `address` has another scheme or none."""
        text = address if isinstance(address, str) else PurePath(address).as_posix()
        if not text.startswith("hf:/"):
            return None
        if not (match := _ADDRESS_PATTERN.fullmatch(text)):
            raise InputError(f"{text}: invalid address; expected hf://owner/repository[@revision][/file]")
        if (file_name := match["file_name"][1:]) and not file_name.endswith(SUFFIX):
            raise InputError(f"{text}: only {SUFFIX} files are downloaded; name one, or pass the path of a local copy")
        return cls(match["repository"], unquote(match["revision"] or "main"), file_name or None)

    def __str__(self) -> str:
        return f"hf://{self.repository}@{quote(self.revision, safe='')}" + f"/{self.file_name}" * bool(self.file_name)

    @property
    def _relative_path(self) -> Path:
        return Path("hub", self.repository, quote(self.revision, safe=""), self.file_name or _DEFAULT_FILE_NAME)

    def find_local_copy(self) -> Path | None:
        """Return the cached file, unless it is missing or truncated."""
        path = find_cached_file(self._relative_path)
        return path if path and read_safetensors_metadata(path) is not None else None

    def fetch_file(self, manual_path: Path | None = None) -> Path:
        """Return the cached file, and download it first if there is none.

        Args:
            manual_path: Where an error tells the user to save the file; by default its path in the cache.
        """
        if path := self.find_local_copy():
            return path
        from huggingface_hub import constants
        from huggingface_hub.utils import WeakFileLock

        path = get_writable_cache_path(self._relative_path)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with _configure_hub_client(), WeakFileLock(path.with_name(f".{path.name}.lock")):
                if not self.find_local_copy():  # another process may have downloaded it meanwhile
                    self._download_file(path)
        except InputError:
            raise
        except Exception as error:  # the HTTP and Xet clients share no exception type
            file_name, revision = quote(self.file_name or _DEFAULT_FILE_NAME), quote(self.revision, safe="")
            raise InputError(
                f"{self.repository}: download failed ({_describe_failure(error)}); retry, or save "
                f"{constants.ENDPOINT}/{self.repository}/resolve/{revision}/{file_name} as "
                f"{manual_path or get_cache_directory() / self._relative_path}"
            ) from error
        return path

    def _download_file(self, path: Path) -> None:
        from huggingface_hub import hf_hub_download

        file_name, metadata = self._request_metadata()
        with (
            tempfile.TemporaryDirectory(prefix=".pc3d-", suffix=".part", dir=path.parent) as directory,
            download_progress.get()() as progress,
        ):
            tqdm_class = _create_tqdm_class(progress, f"Downloading {self.repository}")
            downloaded_path = Path(
                hf_hub_download(
                    self.repository, file_name, revision=self.revision, local_dir=directory,
                    tqdm_class=tqdm_class,
                )
            )  # fmt: skip
            _verify_download(downloaded_path, metadata.etag or "")
            downloaded_path.replace(path)
        log.info("Downloaded %s to %s", self, path)

    def _request_metadata(self) -> tuple[str, Any]:
        """Return the file's name and `HfFileMetadata`. Without a network this fails at once; a download retries."""
        from huggingface_hub import HfApi, constants, get_hf_file_metadata, hf_hub_url
        from huggingface_hub.errors import RemoteEntryNotFoundError

        def request_file(name: str) -> tuple[str, Any]:
            url = hf_hub_url(self.repository, name, revision=self.revision)
            return name, get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)

        try:
            return request_file(self.file_name or _DEFAULT_FILE_NAME)
        except RemoteEntryNotFoundError:
            if self.file_name:
                raise
            all_names = HfApi().list_repo_files(self.repository, revision=self.revision)
            if not (names := [name for name in all_names if name.endswith(SUFFIX)]):
                raise
        if f"best{SUFFIX}" in names:  # an uploaded run directory
            return request_file(f"best{SUFFIX}")
        if len(names) > 1:
            raise InputError(
                f"{self}: the repository has {len(names)} models ({', '.join(names[:5])}); "
                f"name one, as in {self}/{names[0]}"
            )
        return request_file(names[0])


def _verify_download(path: Path, etag: str) -> None:
    if read_safetensors_metadata(path) is None:
        raise OSError("truncated, or not a safetensors file")
    if re.fullmatch("[0-9a-f]{64}", etag):  # the ETag of an LFS or Xet file is its SHA-256
        with path.open("rb") as stream:
            if hashlib.file_digest(stream, "sha256").hexdigest() != etag:
                raise OSError("SHA-256 mismatch")


def _describe_failure(error: Exception) -> str:
    from huggingface_hub import errors

    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
    match cause:
        case errors.OfflineModeIsEnabled():
            return "HF_HUB_OFFLINE is set"
        case errors.GatedRepoError():
            return "gated repository: accept its terms and set HF_TOKEN"
        case errors.RepositoryNotFoundError():
            return "no such repository, or a private one that needs HF_TOKEN"
        case errors.RevisionNotFoundError():
            return "no such revision"
        case errors.RemoteEntryNotFoundError():
            return "no such file"
        case errors.HfHubHTTPError():
            return f"HTTP {cause.response.status_code} {cause.response.reason_phrase}"
    message = str(cause).strip().partition("\n")[0].rstrip(".") or type(cause).__name__
    if type(cause).__name__ in ("ConnectError", "ConnectTimeout"):
        return f"no connection: {message}"
    return "truncated transfer" if message.startswith(("Consistency check", "peer closed")) else message


@contextmanager
def _configure_hub_client() -> Iterator[None]:
    """Hide huggingface_hub's warning for each retry, and limit `HF_HUB_ETAG_TIMEOUT` to `_MAX_TIMEOUT_SECONDS`."""
    from huggingface_hub import constants

    logger = logging.getLogger("huggingface_hub")
    previous_level, previous_timeout = logger.level, constants.HF_HUB_ETAG_TIMEOUT
    constants.HF_HUB_ETAG_TIMEOUT = min(previous_timeout, _MAX_TIMEOUT_SECONDS)  # it overrides any argument
    if previous_level == logging.WARNING:  # its default; HF_HUB_VERBOSITY still applies
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(previous_level)
        constants.HF_HUB_ETAG_TIMEOUT = previous_timeout


def _create_tqdm_class(progress: ProgressCallback, title: str) -> Any:
    """Return a tqdm subclass that prints nothing, and passes its byte count to `progress`."""
    from huggingface_hub.utils import tqdm

    class CallbackTqdm(tqdm):
        def __init__(self, **kwargs: Any) -> None:
            super().__init__(**kwargs | {"file": io.StringIO(), "disable": True})

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            if self.total:
                progress(title, self.n, self.total)

    return CallbackTqdm
