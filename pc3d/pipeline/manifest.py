"""The manifest of an output directory: which files pc3d wrote, and from which inputs.

Each output has one JSON record in the `.pc3d-manifest` directory beside it. Records are replaced
atomically and independently, so processes on several machines need no lock, and a damaged record
affects one output. An output without a valid record is never replaced.
"""

import hashlib
import logging
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from pc3d.core.errors import OutputError
from pc3d.core.files import AnyPath, intercept_rename, open_atomic_stream
from pc3d.io.output_paths import OutputPlan

log = logging.getLogger("pc3d")

MANIFEST_DIRECTORY = ".pc3d-manifest"
# The coarsest timestamp resolution (FAT). Within it, a second write may leave ctime unchanged.
_TIMESTAMP_RESOLUTION_NS = 2 * 10**9


class ProtectedOutputError(OutputError):
    """An output that was edited, or that pc3d did not write, and that is therefore kept."""


class _Record(BaseModel):
    """One output's entry in the manifest.

    Attributes:
        name: the output's file name, for manual inspection.
        contents: maps the output's SHA-256 to the digest of its job. It has a second item, for the
            previous content, only while the output is being replaced.
        digest_cache: maps stat signatures of the output and its inputs to their SHA-256.
    """

    version: Literal[1]
    name: str
    contents: dict[str, str]
    digest_cache: dict[str, str] = {}


class OutputManifest:
    """Guards and records the outputs of one directory run.

    Args:
        overwrite: whether to replace edited and unrecorded outputs too.
    """

    def __init__(self, overwrite: bool = False) -> None:
        self.overwrite, self._protected_count = overwrite, 0
        self._digests: dict[str, str] = {}  # by stat signature
        self._racy_signatures: set[str] = set()  # too recent to identify the content in a later run

    def compute_job_digest(self, config_hash: str, input_paths: Iterable[Path]) -> str:
        """Return a digest of everything that determines an output. Call it before reading."""
        digests = [config_hash, *map(self._get_digest, input_paths)]
        return hashlib.sha256(repr(digests).encode()).hexdigest()

    def is_up_to_date(self, output: Path, config_hash: str, input_paths: list[Path]) -> bool:
        """Return whether `output` was written from these inputs and this configuration.

        An output that was edited afterwards is finished too, and a warning is logged.
        """
        if self.overwrite or not output.is_file() or not (record := _load_record(output)):
            return False
        self._digests |= record.digest_cache
        job_digest = self.compute_job_digest(config_hash, input_paths)
        if job_digest not in record.contents.values():
            return False
        if (digest := self._get_digest(output)) in record.contents:
            if record.contents[digest] != job_digest:
                return False
            cache = self._export_cache([output, *input_paths])
            if cache != record.digest_cache:
                with suppress(OutputError):  # a read-only directory only loses the cache
                    _save_record(output, {digest: job_digest}, cache)
            return True
        if digest is None or len(record.contents) > 1:  # an interrupted write: it may be stale
            return False
        log.warning("%s: kept, because it was modified after pc3d wrote it.", output)
        return True

    def check_replaceable(self, output: Path) -> dict[str, str]:
        """Raise `ProtectedOutputError` unless `output` is absent or exactly as pc3d wrote it.

        Returns the items of `_Record.contents` that must remain until the file is replaced.
        """
        if not os.path.lexists(output):
            return {}
        record = _load_record(output)
        if self.overwrite:
            return record.contents if record else {"unknown": ""}
        if record is None:
            cause = f"{MANIFEST_DIRECTORY} has no valid record that pc3d wrote it"
        elif (digest := _hash_file(output)) is None:  # never from the cache: a miss would lose data
            cause = "it cannot be read to check for edits"
        elif digest not in record.contents:
            cause = "it was modified after pc3d wrote it"
        else:
            return {digest: record.contents[digest]}
        raise ProtectedOutputError(
            f"{output}: kept and not updated, because {cause}; move it away, or pass --overwrite"
        )

    @contextmanager
    def record_write(self, job_digest: str = "", input_paths: Iterable[Path] = ()) -> Iterator[None]:
        """Guard and record the block's atomic writes: an output, and any sidecar file.

        The record is saved before the rename and lists both contents, so a kill at any point
        leaves a recognised output. Checking that late also protects an edit made during the run.
        """
        replaced_contents: dict[Path, dict[str, str]] = {}
        cache = self._export_cache(input_paths)

        def record_before_rename(path: Path, temporary_path: Path) -> None:
            contents = {_hash_file(temporary_path) or "": job_digest}
            if previous_contents := self.check_replaceable(path):
                replaced_contents[path] = contents
            _save_record(path, previous_contents | contents, cache)

        with intercept_rename(record_before_rename):
            yield
        for path, contents in replaced_contents.items():
            with suppress(OutputError):  # the record above is valid too
                _save_record(path, contents, cache)

    def write_unless_protected(self, output: Path, write: Callable[[Path], object]) -> bool:
        """Call `write(output)` and return True, or log why `output` is kept and return False."""
        try:
            with self.record_write():
                write(output)
        except ProtectedOutputError as error:
            log.warning("pc3d: %s", error)
            self._protected_count += 1
            return False
        return True

    def raise_if_protected(self, output_directory: Path) -> None:
        """Raise if `write_unless_protected` kept any output."""
        if self._protected_count:
            raise ProtectedOutputError(
                f"{output_directory}: {self._protected_count:,} existing file(s) were kept and not "
                "updated; move them away, or pass --overwrite"
            )

    def _get_digest(self, path: Path) -> str | None:
        """Return the SHA-256 of `path`, from the cache if its stat signature is unchanged."""
        try:
            signature, change_time_ns = _get_stat_signature(path)
        except OSError:
            return None
        if signature not in self._digests:
            # On Windows ctime is the creation time, which does not reveal a rewrite.
            if os.name == "nt" or time.time_ns() - change_time_ns < _TIMESTAMP_RESOLUTION_NS:
                self._racy_signatures.add(signature)
            if (digest := _hash_file(path)) is None:
                return None
            self._digests[signature] = digest
        return self._digests[signature]

    def _export_cache(self, paths: Iterable[Path]) -> dict[str, str]:
        cache = {}
        for path in paths:
            with suppress(OSError, KeyError):
                if (signature := _get_stat_signature(path)[0]) not in self._racy_signatures:
                    cache[signature] = self._digests[signature]
        return cache


def exclude_recorded_outputs(plan: OutputPlan, input_paths: Iterable[AnyPath]) -> OutputPlan:
    """Return `plan` without the earlier outputs that were discovered below an input directory.

    They remain inputs if a file or their output directory is named: one that has a manifest, or only outputs.
    """
    named_paths = set(map(Path, input_paths))
    recorded_paths = {path for path in plan.outputs if _load_record(path)} - named_paths
    excluded_paths, requested_paths = set[Path](), set[Path]()
    for directory in filter(Path.is_dir, named_paths if recorded_paths else ()):
        sources = {path for path in plan.outputs if path.is_relative_to(directory)}
        is_output_directory = sources <= recorded_paths or (directory / MANIFEST_DIRECTORY).is_dir()
        (requested_paths if is_output_directory else excluded_paths).update(sources & recorded_paths)
    excluded_paths -= requested_paths
    for directory, count in sorted(Counter(path.parent for path in excluded_paths).items()):
        log.info("%s: %d earlier output(s) of pc3d skipped; pass this directory to label them.", directory, count)
    return plan._replace(outputs={path: output for path, output in plan.outputs.items() if path not in excluded_paths})


def _get_stat_signature(path: Path) -> tuple[str, int]:
    """Return a cache key for the content, and the ctime, which no program can set back."""
    status = path.stat()
    fields = path.absolute(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return hashlib.sha256(ascii(fields).encode()).hexdigest()[:32], status.st_ctime_ns


def _hash_file(path: Path) -> str | None:
    """Return the SHA-256 of `path`, or None if it is not a readable regular file."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as stream:
                return hashlib.file_digest(stream, "sha256").hexdigest()
    return None


def _get_record_path(output: Path) -> Path:
    """The name is hashed, because the output's name may already have the maximum length."""
    name_hash = hashlib.sha256(os.fsencode(output.name)).hexdigest()[:32]
    return output.parent / MANIFEST_DIRECTORY / f".{name_hash}.json"


def _load_record(output: Path) -> _Record | None:
    try:
        return _Record.model_validate_json(_get_record_path(output).read_bytes())
    except OSError, ValidationError:
        return None


def _save_record(output: Path, contents: dict[str, str], digest_cache: dict[str, str]) -> None:
    name = ascii(output.name)[1:-1]  # a file name need not be valid Unicode
    record = _Record(version=1, name=name, contents=contents, digest_cache=digest_cache)
    with open_atomic_stream(_get_record_path(output)) as stream:
        stream.write(record.model_dump_json().encode())
