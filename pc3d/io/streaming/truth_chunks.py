"""The ground truth of a file of any size, in chunks."""

from collections.abc import Iterator

from pc3d.core.cloud import CloudSource, PointCloud
from pc3d.core.errors import InputError
from pc3d.core.files import AnyPath
from pc3d.io.formats import registry


def read_truth_chunks(
    path: AnyPath, units: str | None = None, columns: str | None = None, chunk_rows: int = 1_000_000
) -> Iterator[PointCloud]:
    """Yield the rows of `read_truth`, about `chunk_rows` at a time.

    The file is decoded twice, because attribute ranges and label corrections depend on all rows.
    """
    reader = registry.open_reader(path, units, columns)
    normalizer, decoder = reader.create_normalizer(), reader.create_label_decoder()
    for records in reader.read_chunks(chunk_rows):
        channels = reader.get_attributes(records)
        normalizer.merge_ranges(normalizer.measure_ranges(channels))
        if "labels" in channels:
            decoder.extract_labels(records, channels, len(channels["labels"]))
    # `extract_labels` updates checksums, so the second pass needs another decoder for it.
    extractor = reader.create_label_decoder()
    for records in reader.read_chunks(chunk_rows):
        channels = reader.get_attributes(records)
        cloud = normalizer.build_cloud(channels | {"xyz": reader.get_xyz(records)}, CloudSource(reader.path))
        if cloud.labels is not None:
            if ambiguity := reader.label_schema.ambiguity:
                raise InputError(ambiguity)
            _, cloud.labels, noise = decoder.decode_labels(extractor.extract_labels(records, channels, len(cloud)))
            if cloud.labels is None and reader.label_schema.class_codes:
                raise InputError(f"{reader.path}: a label is not an index of the classes in the header; correct it")
            cloud.noise = noise if noise.any() else None
        yield cloud
