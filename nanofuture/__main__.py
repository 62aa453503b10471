"""`nanofuture hilp ...` runs `hilp.py ...` from an installed copy."""

import runpy
import sys

from nanofuture.training.scripts import shipped


def run() -> None:
    found = {name: path for name, path in shipped().items() if b"__main__" in path.read_bytes()}
    name = sys.argv[1].removesuffix(".py") if len(sys.argv) > 1 else "--help"
    usage = f"usage: nanofuture {{{','.join(found)}}} [--help] ..."
    if name in ("-h", "--help"):
        print(usage)
    elif name not in found:
        sys.exit(f"error: no script is named {name!r}; {usage}")
    else:
        sys.argv = sys.argv[1:]
        runpy.run_path(str(found[name]), run_name="__main__")


if __name__ == "__main__":
    run()
