"""The keys with which a server signs sessions and task tokens."""

import secrets

from pydantic import SecretStr

from ..schemas.keys import all_keys


class SigningKeys:
    """It signs with one key, and accepts each that the server has."""

    def __init__(self, key: SecretStr | None) -> None:
        given = [each.get_secret_value().encode() for each in all_keys(key)]
        self.accepted = given or [secrets.token_bytes()]
        self.in_use = self.accepted[0]

    def use(self, key: SecretStr) -> None:
        self.in_use = key.get_secret_value().encode()
