"""Copying what follows the points of a LAS file: EVLRs and waveform packets."""

import filecmp
import io
import shutil
from pathlib import Path
from typing import BinaryIO

from pc3d.core.errors import InputError, OutputError
from pc3d.core.files import get_file_signature, open_atomic_stream
from pc3d.io.formats.common.base import make_read_error
from pc3d.io.formats.las.header import EXTERNAL_WAVEFORM_BIT, INTERNAL_WAVEFORM_BIT, LasFileHeader

_BLOCK_SIZE = 1 << 20
_WAVEFORM_EXTENSIONS = ".wdp", ".WDP", ".wdz", ".WDZ"  # LASzip compresses .wdp to .wdz


class Trailer:
    """The bytes after the points. They may be gigabytes, so they are read only on demand."""

    def __init__(self, path: Path, header: LasFileHeader) -> None:
        self._path, self._header, self._signature = path.absolute(), header, get_file_signature(path)
        self._content: bytes | None = None if header.trailer_range else b""

    def load_content(self) -> None:
        """Make `write_content` independent of the source file."""
        with self._open_content() as stream:
            self._content = stream.read()

    def write_content(self, stream: BinaryIO, header: LasFileHeader) -> None:
        """Append the trailer without the EVLRs that `header` lacks, and update its offsets."""
        source_range, start = self._header.trailer_range, stream.tell()
        retained_ranges = {vlr.file_range for vlr in header.evlrs}
        gaps = [vlr.file_range for vlr in self._header.evlrs if vlr.file_range not in retained_ranges]

        def map_offset(offset: int) -> int:
            removed_size = sum(len(gap) for gap in gaps if gap.start < offset)
            return start + offset - source_range.start - removed_size

        with self._open_content() as source:
            position = source_range.start
            for gap in [*gaps, range(source_range.stop, source_range.stop)]:
                for block_start in range(position, gap.start, _BLOCK_SIZE):
                    stream.write(source.read(min(_BLOCK_SIZE, gap.start - block_start)))
                source.seek(len(gap), io.SEEK_CUR)
                position = gap.stop
        fields, waveform_offset = header.fields, self._header.get_integer("waveform_offset")
        fields["evlr_count"] = len(header.evlrs)
        fields["evlr_offset"] = map_offset(header.evlrs[0].file_range.start) if header.evlrs else 0
        if waveform_offset in source_range:
            fields["waveform_offset"] = map_offset(waveform_offset)
        else:
            fields["waveform_offset"] = 0
            if waveform_offset:
                encoding = header.get_integer("global_encoding")
                fields["global_encoding"] = encoding & ~INTERNAL_WAVEFORM_BIT

    def copy_external_waveforms(self, output_path: Path) -> None:
        """Copy the external waveform file beside `output_path`, where readers find it by the base name."""
        if not self._header.get_integer("global_encoding") & EXTERNAL_WAVEFORM_BIT:
            return
        for source_path in filter(Path.is_file, map(self._path.with_suffix, _WAVEFORM_EXTENSIONS)):
            target_path = output_path.with_suffix(source_path.suffix)
            if target_path.exists() and (
                target_path.samefile(source_path) or filecmp.cmp(source_path, target_path, False)
            ):
                continue
            if target_path.exists() and not output_path.exists():
                raise OutputError(
                    f"{target_path}: it contains other waveforms than {source_path.name}; choose another output name"
                )
            with source_path.open("rb") as source, open_atomic_stream(target_path) as target:
                shutil.copyfileobj(source, target)

    def _open_content(self) -> BinaryIO:
        if self._content is not None:
            return io.BytesIO(self._content)
        if get_file_signature(self._path) != self._signature:
            raise InputError(f"{self._path}: the file was modified while it was read; retry")
        try:
            stream = self._path.open("rb")
        except OSError as error:
            raise make_read_error(self._path, error) from error
        stream.seek(self._header.trailer_range.start)
        return stream
