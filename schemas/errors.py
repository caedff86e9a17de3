"""Errors that are shown to the user as one sentence."""


class Refusal(Exception):
    """The request was understood and not carried out. Nothing was changed."""

    code = "refused"
    status = 409


class BadInput(Refusal):
    code = "bad_input"
    status = 422


class NotFound(Refusal):
    code = "not_found"
    status = 404


class Conflict(Refusal):
    code = "conflict"
    status = 409


class Unauthenticated(Refusal):
    code = "unauthenticated"
    status = 401


class Forbidden(Refusal):
    code = "forbidden"
    status = 403


class Unavailable(Refusal):
    """A part that the request needs is down. Trying again may work."""

    code = "unavailable"
    status = 503
