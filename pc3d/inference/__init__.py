"""From a cloud to a label for every row: grid, pyramid, network, and back to the rows."""

from pc3d.inference.segmenter import Segmenter

__all__ = ["Segmenter"]
