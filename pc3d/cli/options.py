"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

Model = Annotated[
    str,
    Option(
        metavar="NAME|PATH",
        help="A name from `pc3d models`, hf://owner/repository, a model file, a checkpoint or a run directory.",
    ),
]
Votes = Annotated[int, Option(min=1, max=1000, metavar="N", help="Number of inference passes to average.")]
Device = Annotated[str, Option(metavar="D", help="auto, cpu, cuda or cuda:N.")]
Force = Annotated[bool, Option("--force", help="Label a cloud even if it is outside the model's training domain.")]
Units = Annotated[
    str | None, Option(metavar="U", help="Coordinate unit, overriding the file's: m, cm, mm, ft, us-ft, in.")
]
Data = Annotated[Path, Option(metavar="DIR", help="The data set's directory, as downloaded.")]
Columns = Annotated[
    str | None,
    Option(
        metavar="NAMES",
        help="A text table's columns in order, with _ to skip one (_,x,y,z,intensity), or by "
        "header name (x=East,y=North,z=Level).",
    ),
]
Overwrite = Annotated[
    bool,
    Option(
        "--overwrite",
        help="In an output directory, replace every output: even an edited one, or a file that pc3d did not write.",
    ),
]
Memory = Annotated[
    str | None, Option(metavar="SIZE", help="Memory budget, such as 8GB. By default, most of the available memory.")
]
