"""The variables of the programs that an agent starts."""

import os

STANDARD_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def without_settings() -> dict[str, str]:
    """This process's variables, but not the TW_ ones, which include its token."""
    return {name: value for name, value in os.environ.items() if not name.startswith("TW_")}
