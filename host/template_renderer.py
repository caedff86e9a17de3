"""Renders templates in a separate process, so that their CPU time and memory can be limited.

It runs as a script, and answers each line of JSON on standard input with one on standard output.
"""

import json
import resource
import sys
import traceback
from typing import Any

from jinja2 import StrictUndefined, TemplateSyntaxError
from jinja2.sandbox import ImmutableSandboxedEnvironment

MEMORY_LIMIT = 512 * 1024**2


class _Environment(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # A port or a job may be called `items` or `keys`.
        if isinstance(obj, dict) and attribute in obj:
            return obj[attribute]
        return super().getattr(obj, attribute)


def render(text: str, context: dict[str, Any], max_bytes: int) -> dict[str, str]:
    environment = _Environment(undefined=StrictUndefined, keep_trailing_newline=True)
    parts, size = [], 0
    try:
        for part in environment.from_string(text).generate(context):
            size += len(part.encode())
            if size > max_bytes:
                return {"error": f"it makes more than {max_bytes // 1024**2} MiB of text"}
            parts.append(part)
    except MemoryError:
        return {"error": "it needs too much memory"}
    except TemplateSyntaxError as error:
        return {"error": f"line {error.lineno}: {error.message}"}
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f"line {frame.lineno}: " for frame in frames if frame.filename == "<template>"]
        return {"error": "".join(lines[-1:]) + str(error)[:500]}
    return {"text": "".join(parts)}


def main() -> None:
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_LIMIT, MEMORY_LIMIT))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ceiling = resource.getrlimit(resource.RLIMIT_CPU)[1]
    for line in sys.stdin:
        text, context, max_bytes, cpu_seconds = json.loads(line)
        # Limit CPU time, not wall time: it is fair on a busy host, and holds if the agent dies.
        used = sum(resource.getrusage(resource.RUSAGE_SELF)[:2])
        resource.setrlimit(resource.RLIMIT_CPU, (int(used) + 1 + cpu_seconds, ceiling))
        print(json.dumps(render(text, context, max_bytes)), flush=True)


if __name__ == "__main__":
    main()
