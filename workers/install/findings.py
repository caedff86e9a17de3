"""What `tw doctor` reports."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "warning", "problem"]
    # What was checked, such as `certificate`.
    subject: str
    message: str
    remedy: str = ""

    @property
    def sentence(self) -> str:
        return f"{self.message}. {self.remedy}" if self.remedy else self.message


def ok(subject: str, message: str) -> Finding:
    return Finding("ok", subject, message)


def warning(subject: str, message: str, remedy: str) -> Finding:
    return Finding("warning", subject, message, remedy)


def problem(subject: str, message: str, remedy: str) -> Finding:
    return Finding("problem", subject, message, remedy)
