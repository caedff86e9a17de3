"""The region's secret key, and the one that it replaces."""

import hmac

from pydantic import SecretStr


class ChangingKey(SecretStr):
    """`TW_SECRET_KEY` while `TW_OLD_SECRET_KEY` is set, so that whatever gets one gets both."""

    def __init__(self, new: SecretStr, old: SecretStr) -> None:
        super().__init__(new.get_secret_value())
        self.old = old


def all_keys(key: SecretStr | None) -> list[SecretStr]:
    """The old key comes first."""
    if isinstance(key, ChangingKey):
        return [key.old, key]
    return [key] if key else []


def fingerprint(key: SecretStr) -> str:
    """Names a key without revealing it."""
    return hmac.digest(key.get_secret_value().encode(), b"opentwine key", "sha256").hex()[:12]
