"""RandLA-Net (Hu et al., CVPR 2020)."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Literal, cast

import torch
from torch import Tensor, nn

from pc3d import ops
from pc3d.core.errors import InputError
from pc3d.core.memory import split_range
from pc3d.models.shared_mlp import NEGATIVE_SLOPE, FeaturePropagation, SharedMLP, initialize_weight
from pc3d.ops.attention import ABSOLUTE_EDGE_CHANNELS, RELATIVE_EDGE_CHANNELS, compute_edge_geometry
from pc3d.ops.backend import allocate_matrix
from pc3d.ops.batching import BatchVector, flatten_batch, is_batch_vector, make_misplaced_batch_error
from pc3d.ops.geometric_sampling import SamplerName

Encoder = list[tuple[Tensor, Tensor]]
FeatureGetter = Callable[[Tensor | slice], Tensor]

MAX_BLOCK_ELEMENTS = 1 << 21
_STEM_WIDTH, _HEAD_WIDTH, _DECODER_POOLING_WIDTH = 8, 64, 64
_EDGE_CHANNELS = {"absolute": ABSOLUTE_EDGE_CHANNELS, "relative": RELATIVE_EDGE_CHANNELS}
_SAMPLE_EDGE_COUNT, _MAX_SAMPLE_STRIDE = 1 << 12, 64  # for the batch statistics of the position encoding


def check_stages(widths: Sequence[int], ratios: Sequence[int]) -> None:
    """Raise `InputError` unless there is one positive, even width for each ratio."""
    if len(widths) != len(ratios) or not widths or any(width < 2 or width % 2 for width in widths):
        raise InputError(f"widths {list(widths)} must be even, with one for each of the ratios")


class LocalSpatialEncoding(nn.Module):
    """The one or two layers that encode a neighbour's position. `ops.attentive_pool` applies them."""

    def __init__(self, edge_channels: int, width: int, has_second_layer: bool = True) -> None:
        super().__init__()
        self.first = SharedMLP(edge_channels, width)
        self.second = SharedMLP(width, width) if has_second_layer else None

    def forward(self, level: ops.PyramidLevel) -> Encoder:
        if not self.training:
            return [layer.fuse_batch_norm(None) for layer in (self.first, self.second) if layer is not None]
        # Edges are never all in memory, so batch norm uses those of a strided subset of the points.
        edge_channels = len(self.first.weight)
        stride = min(level.neighbours.numel() // _SAMPLE_EDGE_COUNT + 1, _MAX_SAMPLE_STRIDE)
        edges = compute_edge_geometry(level.xyz[::stride], level.xyz[level.neighbours[::stride]], edge_channels)
        edges = edges.flatten(0, 1).to(self.first.weight.dtype)
        with torch.autocast(edges.device.type, enabled=False):  # variances need full precision
            weight, bias = self.first.fuse_batch_norm(edges)
            if self.second is None:
                return [(weight, bias)]
            hidden = ops.dense(edges, weight, shift=bias, slope=NEGATIVE_SLOPE)
            return [(weight, bias), self.second.fuse_batch_norm(hidden)]


class AttentivePooling(nn.Module):
    """A learned weighted mean over each point's neighbours, followed by a shared MLP."""

    def __init__(self, width: int, out_channels: int) -> None:
        super().__init__()
        self.score_weight = initialize_weight(width, width, 2 * width)
        self.unit = SharedMLP(width, out_channels)

    def forward(self, x: Tensor, level: ops.PyramidLevel, encoder: Encoder, residual: Tensor | None = None) -> Tensor:
        pooled = ops.attentive_pool(level.xyz, level.neighbours, x, encoder, self.score_weight, NEGATIVE_SLOPE)
        return self.unit(pooled, residual)


class DilatedResidualBlock(nn.Module):
    """Two consecutive poolings, with a receptive field of two hops, and a shortcut connection."""

    hop_count = 2

    def __init__(self, in_channels: int, width: int, edge_channels: int, slope: float) -> None:
        super().__init__()
        self.width = width
        self.narrow = SharedMLP(in_channels, width // 2)
        self.encoding = LocalSpatialEncoding(edge_channels, width // 2)
        self.first_pooling = AttentivePooling(width, width // 2)
        self.second_pooling = AttentivePooling(width, width)
        self.widen = SharedMLP(width, 2 * width, slope)
        self.shortcut = SharedMLP(in_channels, 2 * width, slope=1.0)

    def forward(self, x: Tensor, level: ops.PyramidLevel) -> Tensor:
        encoder = self.encoding(level)
        y = self.first_pooling(self.narrow(x), level, encoder[:1])
        y = self.second_pooling(y, level, encoder)
        return self.widen(y, residual=self.shortcut(x))


class DecoderPooling(nn.Module):
    """One pooling with a shortcut connection. It smooths the piecewise constant upsampled features."""

    hop_count = 1

    def __init__(self, channels: int, edge_channels: int) -> None:
        super().__init__()
        self.width = min(channels, _DECODER_POOLING_WIDTH)
        self.narrow = SharedMLP(channels, self.width // 2)
        self.encoding = LocalSpatialEncoding(edge_channels, self.width // 2, has_second_layer=False)
        self.pooling = AttentivePooling(self.width, channels)
        nn.init.constant_(self.pooling.unit.norm.weight, 0.3)  # the shortcut dominates initially

    def forward(self, x: Tensor, level: ops.PyramidLevel) -> Tensor:
        return self.pooling(self.narrow(x), level, self.encoding(level), residual=x)


class RandLANet(nn.Module):
    """Computes logits for every point of a cloud of any size. Defaults are the paper's for SemanticKITTI.

    Args:
        widths: the width d of each stage; a stage outputs 2d channels.
        ratios: the subsampling ratio of each stage.
        encoding: "absolute" describes an edge by its length, offset and endpoints, as the paper
            does; "relative" omits the endpoints, so the result does not depend on an origin.
        residual_slope: the negative slope of the LeakyReLU that ends a stage.
        sampler: the subsampling method, as in `ops.build_pyramid`.
        decoder_pooling: whether the decoder also pools over neighbours, at every level but the first.
    """

    def __init__(
        self,
        in_channels: int = 3,
        num_classes: int = 19,
        *,
        widths: Sequence[int] = (16, 64, 128, 256),
        ratios: Sequence[int] = (4, 4, 4, 4),
        neighbours: int = 16,
        encoding: Literal["absolute", "relative"] = "absolute",
        stem_width: int = _STEM_WIDTH,
        dropout: float = 0.5,
        residual_slope: float = NEGATIVE_SLOPE,
        sampler: SamplerName = "random",
        decoder_pooling: bool = False,
    ) -> None:
        super().__init__()
        check_stages(widths, ratios)
        if encoding not in _EDGE_CHANNELS:
            raise InputError(f"unknown encoding {encoding!r}; use 'absolute' or 'relative'")
        self.in_channels, self.num_classes = in_channels, num_classes
        self.ratios, self.neighbours, self.sampler = tuple(ratios), neighbours, sampler
        # The keyword arguments, from which a model file's `Architecture` can be made.
        self.settings = {
            "widths": tuple(widths), "ratios": self.ratios, "neighbours": neighbours, "encoding": encoding,
            "stem_width": stem_width, "dropout": dropout, "residual_slope": residual_slope, "sampler": sampler,
            "decoder_pooling": decoder_pooling,
        }  # fmt: skip

        output_widths = [2 * width for width in widths]
        skip_widths = [output_widths[0], *output_widths[:-1]]
        self.stem = SharedMLP(in_channels, stem_width)
        self.encoder = nn.ModuleList(
            DilatedResidualBlock(stage_channels, width, _EDGE_CHANNELS[encoding], residual_slope)
            for stage_channels, width in zip([stem_width, *output_widths[:-1]], widths, strict=True)
        )
        self.bottleneck = SharedMLP(output_widths[-1], output_widths[-1])
        self.decoder = nn.ModuleList(
            FeaturePropagation(skip, coarse, skip) for skip, coarse in zip(skip_widths, output_widths, strict=True)
        )
        self.blenders = nn.ModuleList(
            DecoderPooling(skip, _EDGE_CHANNELS[encoding]) for skip in skip_widths[1:] if decoder_pooling
        )
        self.head = nn.Sequential(
            SharedMLP(skip_widths[0], _HEAD_WIDTH), SharedMLP(_HEAD_WIDTH, 32), nn.Dropout(dropout)
        )
        self.class_weight = initialize_weight(32, num_classes, num_classes)
        self.class_bias = nn.Parameter(torch.zeros(num_classes))

    def forward(
        self,
        xyz: Tensor,
        features: Tensor,
        pyramid: ops.Pyramid | None = None,
        *,
        lengths: Sequence[int] | None = None,
        batch: BatchVector | None = None,
    ) -> Tensor:
        """Map (N, 3) positions and (N, in_channels) features to (N, num_classes) logits.

        For a batch, concatenate the clouds and pass their `lengths` or the sorted (N,) cloud indices
        `batch`, or pass dense (B, N, 3) and (B, N, in_channels) tensors for (B, N, num_classes) logits.
        Without a `pyramid` one is built: with a fresh random sample in training, and always the same
        one in evaluation.
        """
        self._check_argument_order(xyz, features, pyramid)
        if pyramid is not None and batch is not None:
            raise InputError("batch has no effect with a pyramid; omit it here, and pass it to build_pyramid")
        xyz, layout = flatten_batch(xyz, lengths, batch, "xyz")
        expected = (*(layout.dense_shape or (len(xyz),)), self.in_channels)
        if (shape := tuple(features.shape)) != expected:
            is_channels_first = shape == (*expected[:-2], expected[-1], expected[-2])
            hint = ": it is channels-first, so pass features.swapaxes(-1, -2)" if is_channels_first else ""
            raise InputError(f"features has shape {shape}; expected {expected}{hint}")
        features = layout.flatten_values(features, "features")
        if len(xyz) == 0:
            return layout.unflatten_values(features.new_zeros(0, self.num_classes))
        if pyramid is None:
            seed = int(torch.randint(2**31, ())) if self.training else 0
            pyramid = ops.build_pyramid(
                xyz, self.ratios, self.neighbours, lengths=layout.lengths, seed=seed, sampler=self.sampler
            )
        if (len(pyramid.order), len(pyramid.levels)) != (len(xyz), len(self.encoder)):
            raise InputError("`pyramid` was built for another cloud or network; rebuild it")

        order, is_single_block = pyramid.order, self.training or torch.is_grad_enabled()
        blocks = self.forward_chunked(
            lambda indices: features.index_select(0, order[indices]),
            pyramid,
            None if is_single_block else MAX_BLOCK_ELEMENTS,
        )
        del pyramid  # so that it can be freed level by level
        return layout.unflatten_values(_assemble_blocks(blocks, len(xyz)))

    def _check_argument_order(self, xyz: Tensor, features: Tensor, pyramid: object) -> None:
        """Raise for the order of PyTorch Geometric's networks, `(x, pos, batch)`."""
        call = "network(xyz, features, batch=...)"
        if xyz is None or features is None:
            raise InputError(f"xyz or features is None; call {call}, with xyz as the features if there are no others")
        if is_batch_vector(features):
            raise make_misplaced_batch_error("features", call)
        if not isinstance(features, Tensor) or not hasattr(xyz, "shape"):
            raise InputError(
                f"xyz has type {type(xyz).__name__} and features {type(features).__name__}; "
                "expected tensors, so convert them with torch.as_tensor"
            )
        if self.in_channels != 3 and (xyz.shape[-1:], features.shape[-1:]) == ((self.in_channels,), (3,)):
            raise InputError(
                f"xyz has shape {tuple(xyz.shape)} and features {tuple(features.shape)}, so they are swapped; "
                f"positions come first: {call}"
            )
        if is_batch_vector(pyramid):
            raise make_misplaced_batch_error("pyramid", f"{call}, with positions first")
        if pyramid is not None and not isinstance(pyramid, ops.Pyramid):
            raise InputError(
                f"pyramid has type {type(pyramid).__name__}; expected a Pyramid, or the keyword lengths= or batch="
            )

    def forward_chunked(
        self, features: FeatureGetter, pyramid: ops.Pyramid, max_block_elements: int | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Run one forward pass, and yield the input indices and logits of one block of points at a time.

        Each stage processes one block at a time, with the halo that the block depends on. So the result
        is exact, and only the stages' outputs are ever in memory for all points.

        Args:
            features: returns the features at indices into the pyramid's first level.
            max_block_elements: points in a block, times the stage's width. None is a single block.
        """
        order, levels = pyramid.order, list(pyramid.levels)
        nearest = [level.nearest for level in levels]
        decoder_poolings = list(zip(self.blenders, levels[1:], strict=False))
        get_inputs: FeatureGetter = partial(self._embed_features, features)
        del features, pyramid  # a level's neighbours are freed once its stage is done

        skips: list[Tensor] = []
        for stage in self.encoder:
            y = _run_stage(stage, get_inputs, levels[0], max_block_elements)
            skips.append(get_inputs(slice(None)) if skips else y)
            get_inputs = partial(_select_rows, ops.max_pool(y, levels.pop(0).groups))
            del y
        x = self.bottleneck(get_inputs(slice(None)))
        finest_layer, *coarser_layers = cast(Sequence[FeaturePropagation], self.decoder)
        for layer in reversed(coarser_layers):
            x = layer(skips.pop(), layer.project_coarse(x), nearest.pop())
            if decoder_poolings:
                pooling, level = decoder_poolings.pop()
                x = _run_stage(pooling, partial(_select_rows, x), level, max_block_elements)

        x = finest_layer.project_coarse(x)
        # A single block avoids `len(order)`, which an export would turn into a constant.
        blocks = split_range(len(order), max_block_elements // _HEAD_WIDTH) if max_block_elements else [slice(None)]
        for indices in blocks:
            y = self.head(finest_layer(skips[0][indices], x, nearest[0][indices]))
            yield order[indices], ops.dense(y, self.class_weight, shift=self.class_bias)

    def _embed_features(self, features: FeatureGetter, indices: Tensor | slice) -> Tensor:
        return self.stem(features(indices).to(self.class_bias))


def _select_rows(x: Tensor, indices: Tensor | slice) -> Tensor:
    return x[indices] if isinstance(indices, slice) else x.index_select(0, indices)


def _run_stage(
    stage: nn.Module, get_inputs: FeatureGetter, level: ops.PyramidLevel, max_block_elements: int | None
) -> Tensor:
    point_count, width = level.xyz.shape[0], cast(int, stage.width)
    if max_block_elements is None or point_count * width <= max_block_elements:
        return stage(get_inputs(slice(None)), level)

    def iterate_blocks() -> Iterator[tuple[slice, Tensor]]:
        for core_slice in split_range(point_count, max(1, max_block_elements // width)):
            indices, block_level = level.extract_block_with_halo(core_slice, cast(int, stage.hop_count))
            yield core_slice, stage(get_inputs(indices), block_level)[: core_slice.stop - core_slice.start]

    return _assemble_blocks(iterate_blocks(), point_count)


def _assemble_blocks(blocks: Iterator[tuple[Tensor | slice, Tensor]], row_count: int) -> Tensor:
    """Assemble a matrix of `row_count` rows from pairs of row indices and values."""
    indices, block = next(blocks)
    matrix = allocate_matrix(block, row_count)
    matrix[indices] = block
    for indices, block in blocks:
        matrix[indices] = block
    return matrix
