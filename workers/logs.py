"""How servers, schedulers and agents log: TW_LOG_FORMAT and TW_LOG_LEVEL."""

import json
import logging
from collections.abc import Mapping
from datetime import UTC, datetime

from temporalio import runtime

from ..schemas.errors import BadInput

_LEVELS = ("debug", "info", "warning", "error")
# What Temporal's library attaches to the records of workflows and activities.
_CONTEXT = ("temporal_workflow", "temporal_activity")


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **{key: getattr(record, key) for key in _CONTEXT if hasattr(record, key)},
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def _choice(env: Mapping[str, str], name: str, default: str, choices: tuple[str, ...]) -> str:
    chosen = env.get(name, "").strip().lower() or default
    if chosen not in choices:
        raise BadInput(f"{name} must be one of {', '.join(choices)}, not {chosen!r}")
    return chosen


def configure_logs(env: Mapping[str, str]) -> None:
    handler = logging.StreamHandler()
    if _choice(env, "TW_LOG_FORMAT", "text", ("text", "json")) == "json":
        handler.setFormatter(JsonFormatter())
    logging.basicConfig(
        level=_choice(env, "TW_LOG_LEVEL", "info", _LEVELS).upper(),
        format="%(asctime)s %(levelname)s %(name)s: %(message)s",
        handlers=[handler],
    )
    logging.captureWarnings(True)
    # At their lowest levels the HTTP libraries would log headers.
    for chatty in ("httpx", "httpx2", "httpcore", "httpcore2", "alembic"):
        logging.getLogger(chatty).setLevel(logging.WARNING)
    if _logs_json():
        runtime.Runtime.set_default(temporal_runtime(), error_if_already_set=False)


def _logs_json() -> bool:
    return any(isinstance(each.formatter, JsonFormatter) for each in logging.root.handlers)


def temporal_runtime(measurements: runtime.MetricBuffer | None = None) -> runtime.Runtime:
    """Without forwarding, Temporal's core would write plain text among the JSON logs."""
    forwarding = runtime.LogForwardingConfig(logging.getLogger("temporal"))
    logs = runtime.LoggingConfig(
        runtime.LoggingConfig.default.filter, forwarding if _logs_json() else None
    )
    return runtime.Runtime(telemetry=runtime.TelemetryConfig(logging=logs, metrics=measurements))
