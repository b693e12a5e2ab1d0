"""Optimisers: AdamW, optionally with Muon for the hidden matrices, and those of the stereo papers."""

from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from pc3d.ops.backend import is_on_accelerator

_MOMENTUM = 0.9
_PADDING_MULTIPLE = 256


def build_optimizer(network: nn.Module, name: str, weight_decay: float) -> torch.optim.Optimizer:
    """Return the optimiser called `name`. The trainer sets its learning rate at each step."""
    if name in ("adamw", "muon"):
        return MuonAdamW(network, weight_decay, muon=name == "muon")
    optimizer_types: dict[str, Any] = {
        "adam": torch.optim.Adam,
        "sgd": partial(torch.optim.SGD, momentum=_MOMENTUM),
        "rmsprop": torch.optim.RMSprop,
        "adagrad": torch.optim.Adagrad,
    }
    return optimizer_types[name](network.parameters(), weight_decay=weight_decay)


def get_state_keys(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> set[str]:
    """Return the names of the tensors that `optimizer` stores for each parameter of `group`."""
    if isinstance(optimizer, torch.optim.SGD):
        return {"momentum_buffer"}
    if isinstance(optimizer, torch.optim.RMSprop):
        return {"step", "square_avg"}
    if isinstance(optimizer, torch.optim.Adagrad):
        return {"step", "sum"}
    return {"momentum"} if group.get("kind") == "hidden" else {"step", "exp_avg", "exp_avg_sq"}


class MuonAdamW(torch.optim.Optimizer):
    """AdamW, with Muon (Jordan et al., 2024) for the hidden matrices if `muon` is set.

    `torch.optim.Muon` computes in bfloat16, which most CPUs only emulate.
    """

    def __init__(self, network: nn.Module, weight_decay: float, muon: bool) -> None:
        groups: dict[str, list[Tensor]] = {"hidden": [], "matrices": [], "vectors": []}
        for name, parameter in network.named_parameters():
            if not parameter.requires_grad:
                continue
            matrix_shape = len(parameter), parameter[0].numel()  # convolution weights are flattened
            is_hidden = muon and min(matrix_shape) >= 8 and name != "class_weight"
            kind = "vectors" if parameter.ndim == 1 else "hidden" if is_hidden else "matrices"
            groups[kind].append(parameter)
        group_options: list[dict[str, Any]] = [
            {"params": parameters, "kind": kind, "weight_decay": weight_decay * (kind != "vectors")}
            for kind, parameters in groups.items()
        ]
        super().__init__(group_options, {"lr": 1e-3})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if group["params"]:
                update = self._apply_muon if group["kind"] == "hidden" else self._apply_adamw
                update(group["params"], group["lr"], group["weight_decay"])

    def _apply_muon(self, matrices: list[Any], learning_rate: float, weight_decay: float) -> None:
        momenta = [self._get_state_tensor(matrix, "momentum") for matrix in matrices]
        gradients = [matrix.grad for matrix in matrices]
        torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
        torch._foreach_mul_(matrices, 1 - learning_rate * weight_decay)
        nesterov_updates = [matrix.flatten(1) for matrix in torch._foreach_lerp(gradients, momenta, _MOMENTUM)]
        for matrix, direction in zip(matrices, _orthogonalize(nesterov_updates), strict=True):
            # This factor matches AdamW's update magnitude, so one learning rate serves both.
            scale = 0.2 * max(direction.shape) ** 0.5
            matrix.add_(direction.reshape_as(matrix), alpha=-learning_rate * scale)

    def _apply_adamw(self, parameters: list[Any], learning_rate: float, weight_decay: float) -> None:
        means, squares = ([self._get_state_tensor(p, k) for p in parameters] for k in ("exp_avg", "exp_avg_sq"))
        steps = [self._get_state_tensor(p, "step", ()) for p in parameters]
        adamw(
            parameters, [p.grad for p in parameters], means, squares, [], steps, fused=True,
            amsgrad=False, beta1=_MOMENTUM, beta2=0.99, lr=learning_rate, weight_decay=weight_decay, eps=1e-8,
            maximize=False,
        )  # fmt: skip

    def _get_state_tensor(self, parameter: Tensor, key: str, shape: tuple[int, ...] | None = None) -> Tensor:
        state = self.state[parameter]
        if key not in state:
            state[key] = parameter.new_zeros(parameter.shape if shape is None else shape)
        # Loading a state leaves step counts on the CPU, and the fused update needs them on the device.
        state[key] = state[key].to(parameter.device)
        return state[key]


def _orthogonalize(matrices: list[Tensor]) -> list[Tensor]:
    """Move the singular values of each matrix close to 1, in place, and return `matrices`."""
    # On a GPU, kernel launches dominate, so the matrices are zero-padded to a few batched shapes.
    multiple = _PADDING_MULTIPLE if is_on_accelerator(matrices[0]) else 1
    batches = defaultdict(list)
    for matrix in matrices:
        wide_matrix = matrix.T if matrix.shape[0] > matrix.shape[1] else matrix
        batches[tuple(-(-side // multiple) * multiple for side in wide_matrix.shape)].append(wide_matrix)
    for shape, members in batches.items():
        x = members[0].new_zeros(len(members), *shape)
        regions = [(n, slice(len(matrix)), slice(matrix.shape[1])) for n, matrix in enumerate(members)]
        torch._foreach_copy_([x[region] for region in regions], members)
        x /= x.norm(dim=(1, 2), keepdim=True) + 1e-12
        for _ in range(4):  # Newton-Schulz steps
            gram = x @ x.mT
            polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
            x = torch.baddbmm(x, polynomial, x, beta=3.4445)
        torch._foreach_copy_(members, [x[region] for region in regions])
    return matrices
