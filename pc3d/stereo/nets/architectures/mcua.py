"""MCUA and EMCUA (Nie et al., 2019): PSMNet with links between feature stages and from a child network.

The authors published neither code nor a table of layers, so the connections are a reconstruction.
"""

import copy
from typing import Literal, NamedTuple

from torch import Tensor, nn
from torch.nn import functional

from pc3d.stereo.nets.architectures.psmnet import PyramidFeatures, StackedHourglass, StackedHourglassConfig
from pc3d.stereo.nets.cost_volumes import warp_to_left
from pc3d.stereo.nets.layers import Conv, Refiner


class LinkPattern(NamedTuple):
    """The outputs that are added to the input of each stage. Stage 7 is the pyramid pooling.

    Attributes:
        links: the earlier stages that feed a stage, besides its predecessor.
        child: how stages 0-3 are computed at quarter size: with shared weights, separate weights, or by pooling.
        child_links: the child stages that feed stages 5-7.
    """

    links: dict[int, tuple[int, ...]]
    child: Literal["shared", "separate", "pooled"] | None = None
    child_links: tuple[int, ...] = ()


_DENSE = {2: (0,), 3: (0, 1), 4: (0, 1, 2), 6: (4,), 7: (4, 5)}
_TREE = {2: (0,), 4: (1, 2), 6: (4,), 7: (5,)}
PATTERNS = {
    "mcua": LinkPattern(_DENSE, "shared", (0, 1, 2, 3)),
    "dense": LinkPattern(_DENSE),
    "dla": LinkPattern(_TREE, "pooled", (3,)),
    "uchi": LinkPattern(_DENSE, "separate", (0, 1, 2, 3)),
    "chi": LinkPattern(_DENSE, "shared", (3,)),
    "denpool": LinkPattern(_DENSE, "pooled", (0, 1, 2, 3)),
}


class McuaConfig(StackedHourglassConfig):
    """`residual` makes it EMCUA."""

    name: Literal["mcua"] = "mcua"
    pattern: Literal["mcua", "dense", "dla", "uchi", "chi", "denpool"] = "mcua"
    residual: bool = False


class LinkedFeatures(PyramidFeatures):
    def __init__(self, config: McuaConfig) -> None:
        super().__init__(config)
        self.pattern = pattern = PATTERNS[config.pattern]
        self.child = copy.deepcopy(self.stages[:4]) if pattern.child == "separate" else None
        self.links = nn.ModuleDict()
        for stage in range(1, 8):
            parent_sources = {f"f{source_stage}": source_stage for source_stage in pattern.links.get(stage, ())}
            for source, source_stage in (
                parent_sources | {f"c{source_stage}": source_stage for source_stage in pattern.child_links if stage > 4}
            ).items():
                link = Conv(self.widths[source_stage], self.widths[stage - 1], 1, slope=None)
                self.links[f"{source}_{stage}"] = link

    def forward(self, x: Tensor) -> Tensor:
        outputs, child_output = dict[str, Tensor](), functional.avg_pool2d(x, 2)
        for index, stage in enumerate(self.stages):
            outputs[f"f{index}"] = x = stage(self._add_linked_outputs(index, x, outputs))
            if index < 4 and self.pattern.child == "pooled":
                outputs[f"c{index}"] = functional.avg_pool2d(x, 2)
            elif index < 4 and self.pattern.child:
                outputs[f"c{index}"] = child_output = (self.child or self.stages)[index](child_output)
        return self.apply_pyramid_pooling(outputs["f4"], self._add_linked_outputs(7, x, outputs))

    def _add_linked_outputs(self, stage: int, x: Tensor, outputs: dict[str, Tensor]) -> Tensor:
        keyed_outputs = ((f"{source}_{stage}", output) for source, output in outputs.items())
        linked = [self.links[key](output) for key, output in keyed_outputs if key in self.links]
        return sum(linked, x).relu() if linked else x


class Mcua(StackedHourglass):
    def __init__(self, config: McuaConfig) -> None:
        super().__init__(config, LinkedFeatures(config))
        w, self.refiner = config.width, None
        self.pixel_bytes += 6 * w
        if config.residual:
            self.refiner = Refiner([Conv(10, w, 5), Conv(w, w, 5)], w, 5)
            self.loss_weights += (1,)

    def predict_stages(self, left: Tensor, right: Tensor, disparity_count: int) -> list[Tensor]:
        disparities = super().predict_stages(left, right, disparity_count)
        if self.refiner is None:
            return disparities
        warped = warp_to_left(right, disparities[-1].detach())
        return [*disparities, self.refiner(disparities[-1], left, warped, (left - warped).abs())]
