"""A volume's `backup`, and an entitlement's `backups`."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from .base import Spec
from .cron import check_cron
from .mistakes import refuse
from .text_fields import Argument, EnvName, Line
from .units import Name, Text

_REPOSITORY = re.compile(r"/|(local|sftp|rest|s3|swift|b2|azure|gs|rclone):.")
_PASSWORD_IN_URL = re.compile(r"://[^/@]*:[^/@]*@")


class Backup(Spec):
    # Without one, backups are made only on demand.
    schedule: Annotated[Text, AfterValidator(check_cron)] | None = None
    # How many of each task's backups stay in the repository.
    keep: int = Field(default=7, ge=1, le=10_000)
    # Runs in the task first. If it fails, so does the backup.
    before: list[Argument] | None = Field(default=None, min_length=1)


class Repository(Spec):
    """A restic repository."""

    repository: Line
    # Each of restic's environment variables, with the name of the secret that has its value.
    secrets: dict[EnvName, Name] = Field(default_factory=dict, max_length=32)

    @model_validator(mode="after")
    def _can_be_opened(self) -> Self:
        if not _REPOSITORY.match(self.repository):
            cause = "is not a restic repository: write it like s3:https://HOST/BUCKET, or /PATH"
            refuse([(("repository",), cause)])
        if _PASSWORD_IN_URL.search(self.repository):
            refuse([(("repository",), "contains a password: pass that in `secrets`")])
        if "RESTIC_PASSWORD" not in self.secrets:
            cause = "needs RESTIC_PASSWORD, with the name of the secret that encrypts the backups"
            refuse([(("secrets",), cause)])
        return self
