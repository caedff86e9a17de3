"""`python -m benchmarks NAME ...` runs `main(argv)` of benchmarks/NAME.py."""

import ast
import importlib
import sys
from pathlib import Path

from opentwine.schemas.errors import BadInput


def available() -> dict[str, str]:
    """Each benchmark's first line of documentation, read without importing what it needs."""
    found = {}
    for path in sorted(Path(__file__).parent.glob("[a-z]*.py")):
        module = ast.parse(path.read_bytes())
        if any(isinstance(node, ast.FunctionDef) and node.name == "main" for node in module.body):
            found[path.stem] = (ast.get_docstring(module) or "").partition("\n")[0]
    return found


def main(argv: list[str]) -> int:
    benchmarks = available()
    name = argv[0].replace("-", "_") if argv else ""
    if name not in benchmarks:
        asked = argv[:1] in (["-h"], ["--help"])
        lines = [f"there is no benchmark {argv[0]!r}"] if argv and not asked else []
        lines.append("usage: scripts/bench NAME [--help] [ARGUMENT...]\n")
        lines += [f"  {name:16}{summary}" for name, summary in benchmarks.items()]
        print("\n".join(lines), file=sys.stdout if asked else sys.stderr)
        return 0 if asked else 2
    try:
        return int(importlib.import_module(f"benchmarks.{name}").main(argv[1:]) or 0)
    except BadInput as error:
        print(error, file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
