"""Fused convolution and batch norm, for inference.

On the CPU a volume is convolved one depth slice at a time: torch's 2D kernels are several times faster than
most of its 3D kernels, and their inputs and outputs stay in the cache.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.fusion import fuse_conv_bn_weights

from pc3d.ops.backend import allocate_matrix, can_use_cpu_kernels, to_kernel_array
from pc3d_kernels.cpu.network import winograd
from pc3d_kernels.cpu.runtime import run_in_parallel

_SIMD_CHANNELS = 16  # up to this many output channels take the same time as one
# F(4, 3) evaluates at 0, 1, -1, 2, -2 and infinity.
_INTERPOLATION_POINTS = np.array([0, 1, -1, 2, -2])
_OUTPUT_TRANSFORM = np.c_[_INTERPOLATION_POINTS ** np.arange(4)[:, None], [0, 0, 0, 1]].astype(np.float32)
_FILTER_TRANSFORM = np.r_[_INTERPOLATION_POINTS[:, None] ** np.arange(3) / [[4], [-6], [-6], [24], [24]], [[0, 0, 1]]]
_INPUT_TRANSFORM = np.array(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ],
    np.float32,
)


def apply_conv_norm(x: Tensor, conv: Any, norm: Any = None) -> Tensor:
    """Return `norm(conv(x))` in evaluation mode, for (B, C, H, W) or (B, C, D, H, W). `conv` may be transposed."""
    weight, bias = conv.weight, conv.bias
    if norm is not None:
        statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        weight, bias = fuse_conv_bn_weights(weight, bias, *statistics, conv.transposed)
    if torch.is_autocast_enabled(x.device.type):  # CPU autocast does not cover torch.convolution
        dtype = torch.get_autocast_dtype(x.device.type)
        x, weight, bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    if x.ndim != 5 or not can_use_cpu_kernels(x):
        return _apply_convolution(x, conv, weight, bias)
    is_standard_kernel = conv.stride[0] == conv.padding[0] == 1 and weight.shape[2] == 3 and not conv.transposed
    use_winograd = is_standard_kernel and len(x) == 1 and conv.out_channels >= _SIMD_CHANNELS
    return (_convolve_winograd if use_winograd else _convolve_by_slice)(x, conv, weight, bias)


def _apply_convolution(x: Tensor, conv: Any, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve with the settings of `conv` for the last `x.ndim - 2` axes."""
    stride, padding, dilation, output_padding = (
        setting[2 - x.ndim :] for setting in (conv.stride, conv.padding, conv.dilation, conv.output_padding)
    )
    return torch.convolution(x, weight, bias, stride, padding, dilation, conv.transposed, output_padding, 1)


def _convolve_by_slice(x: Tensor, conv: Any, weight: Tensor, bias: Tensor | None) -> Tensor:
    stride, padding, taps = conv.stride[0], conv.padding[0], range(weight.shape[2])
    filters = [tap_weight.contiguous(memory_format=torch.channels_last) for tap_weight in weight.unbind(2)]
    if conv.transposed:
        depth = (x.shape[2] - 1) * stride - 2 * padding + len(taps) + conv.output_padding[0]
    else:
        depth = (x.shape[2] + 2 * padding - len(taps)) // stride + 1
    is_narrow = len(taps) * conv.out_channels <= _SIMD_CHANNELS
    stacked_filters = torch.cat(filters, dim=int(conv.transposed))

    out, written_indices = None, set[int]()
    for input_index, depth_slice in enumerate(x.unbind(2)):
        depth_slice = depth_slice.contiguous(memory_format=torch.channels_last)
        tap_outputs = (
            _apply_convolution(depth_slice, conv, stacked_filters, None).chunk(len(taps), dim=1) if is_narrow else None
        )
        for tap in taps:
            output_index, remainder = divmod(input_index + padding - tap, stride)
            if conv.transposed:
                output_index, remainder = input_index * stride - padding + tap, 0
            if remainder or not 0 <= output_index < depth:
                continue
            tap_output = tap_outputs[tap] if tap_outputs else _apply_convolution(depth_slice, conv, filters[tap], None)
            out = allocate_volume(tap_output, depth) if out is None else out
            if output_index in written_indices:
                out[:, :, output_index] += tap_output
            else:
                torch.add(tap_output, 0 if bias is None else bias[:, None, None], out=out[:, :, output_index])
                written_indices.add(output_index)
    assert out is not None
    return out


def _convolve_winograd(x: Tensor, conv: Any, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute four depth slices with six 2D convolutions instead of twelve (Lavin and Gray, 2016)."""
    _, channels, depth, height, width = x.shape
    input_slices = to_kernel_array(x.movedim(1, -1)).reshape(depth, -1)
    filters = torch.einsum("st,oitab->soiab", weight.new_tensor(_FILTER_TRANSFORM), weight)
    filters = filters.movedim(2, -1).contiguous().movedim(-1, 2)
    out = allocate_volume(x.new_empty(1).expand(1, len(weight), height, width), depth)
    output_slices, zero_slice = to_kernel_array(out.movedim(1, -1)).reshape(depth, -1), np.zeros_like(input_slices[0])
    transformed = np.empty((6, input_slices.shape[1]), np.float32)
    images = torch.from_numpy(transformed).view(6, 1, height, width, channels).movedim(-1, 2)
    for start in range(0, depth, 4):
        window = tuple(
            input_slices[index] if 0 <= index < depth else zero_slice for index in range(start - 1, start + 5)
        )
        run_in_parallel(
            winograd.apply_transform,
            transformed.shape[1],
            _INPUT_TRANSFORM,
            window,
            transformed,
            grain_size=winograd.BLOCK_ELEMENTS,
        )
        # The second product has coefficient 1 in every output, so it carries the bias.
        products = (
            _apply_convolution(images[index], conv, filters[index], bias if index == 1 else None) for index in range(6)
        )
        product_rows = tuple(to_kernel_array(product.movedim(1, -1)).ravel() for product in products)
        run_in_parallel(
            winograd.apply_transform,
            output_slices.shape[1],
            _OUTPUT_TRANSFORM,
            product_rows,
            output_slices[start : start + 4],
            grain_size=winograd.BLOCK_ELEMENTS,
        )
    return out


def allocate_volume(depth_slice: Tensor, depth: int) -> Tensor:
    """Return an uninitialised channels-last (B, C, depth, H, W) tensor for slices like (B, C, H, W) `depth_slice`."""
    batch_size, channels, height, width = depth_slice.shape
    rows = allocate_matrix(depth_slice[0, :, :1, 0].T, batch_size * depth * height * width)
    return rows.view(batch_size, depth, height, width, channels).movedim(-1, 1)
