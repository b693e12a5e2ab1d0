"""Regenerate docs/benchmarks.md: run the command that opens each block, and keep what it prints.

    python -m tools.benchmarks.update_docs --data DIR [--psmnet CLONE] [--only WORD ...]

It takes about half an hour on two cores, which should be idle. A block whose command fails, or
needs the clone when none is given, stays as it is.
"""

import argparse
import re
import shlex
import subprocess
import sys
from pathlib import Path
from string import Template

from pc3d.core.files import create_atomic_path

ROOT = Path(__file__).resolve().parents[2]
DOCUMENT_PATH = ROOT / "docs/benchmarks.md"
_BLOCK_PATTERN = re.compile(r"```console\n\$ (python [^\n]*)\n.*?```", re.DOTALL)


def run_command(command: str, variables: dict[str, str]) -> str | None:
    try:
        arguments = [Template(argument).substitute(variables) for argument in shlex.split(command)[1:]]
    except KeyError:
        return None
    process = subprocess.run([sys.executable, *arguments], cwd=ROOT, stdout=subprocess.PIPE, text=True)
    # Local paths are removed from the output.
    text = process.stdout.replace(variables["DATA"], "$DATA")
    return None if process.returncode else re.sub(r"(?<![\w$])/(?:[\w.-]+/)+", "", text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the directory of the data sets")
    parser.add_argument("--psmnet", type=Path, help="a clone of github.com/JiaRenChang/PSMNet")
    parser.add_argument("--only", nargs="+", default=[""], help="substrings of the commands to run")
    args, skipped = parser.parse_args(), []
    variables = {"DATA": str(args.data.resolve())}
    variables["SCANS"] = f"{variables['DATA']}/semantickitti/sequences/08/velodyne"
    variables["TILE"] = str(next(Path(variables["DATA"]).glob("formats/**/*77060_627755*")))
    variables |= {"PSMNET": str(args.psmnet.resolve())} if args.psmnet else {}
    for command in _BLOCK_PATTERN.findall(DOCUMENT_PATH.read_text("utf-8")):
        if not any(argument in command for argument in args.only):
            continue
        print(command, flush=True)
        if (output := run_command(command, variables)) is None:
            skipped.append(command)
            continue
        text = DOCUMENT_PATH.read_text("utf-8")
        old_block = next(block[0] for block in _BLOCK_PATTERN.finditer(text) if block[1] == command)
        with create_atomic_path(DOCUMENT_PATH) as temporary_path:
            temporary_path.write_text(text.replace(old_block, f"```console\n$ {command}\n{output}```"), "utf-8")
    sys.exit("\n  ".join(["Not updated:", *skipped]) if skipped else 0)


if __name__ == "__main__":
    main()
