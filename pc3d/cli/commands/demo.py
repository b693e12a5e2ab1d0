"""`pc3d demo`."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

import pc3d
from pc3d.cli import options
from pc3d.cli.console import print_result, print_summary


def run_demo(
    out: Annotated[Path, Option("-o", "--out", metavar="DIR", help="The output directory.")] = Path("pc3d-demo"),
    seed: Annotated[int, Option(min=0, metavar="N", help="The seed of the street generator.")] = 3,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
) -> None:
    """Label a scan and a stereo pair of a generated street."""
    from pc3d.datasets import street
    from pc3d.pipeline.manifest import OutputManifest

    print_result(f"This street is generated (seed {seed}), not real data. Nothing is downloaded.")
    scene = street.generate(seed)
    jobs = [
        ("scan.ply", "laser scan", "lidar-street", pc3d.PointCloud(scene.scan.xyz, None, scene.scan.intensity)),
        ("stereo.ply", "stereo pair", "stereo-street", pc3d.stereo.reconstruct(scene.left, scene.right, scene.rig)),
    ]
    panels, manifest = [], OutputManifest(overwrite)
    for name, sensor, model, cloud in jobs:
        result = pc3d.Segmenter.load(model, device)(cloud)
        write = partial(pc3d.write, cloud=cloud, result=result)
        if manifest.write_unless_protected(out / name, write):
            print_summary(out / name, result)
        panels.append(pc3d.view.render(cloud, result, title=f"Generated {sensor}, labelled by {model}"))

    left_image = scene.left.copy()
    pc3d.view.draw_title(left_image, "Generated left image")
    panels.insert(1, left_image)
    image_path = out / "demo.png"
    if manifest.write_unless_protected(image_path, lambda path: pc3d.view.save_picture(path, panels)):
        print_result(f"{image_path}: an image of both clouds")
    manifest.raise_if_protected(out)
