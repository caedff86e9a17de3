"""Works out from skopeo's or umoci's error text why a pull failed, and whether to retry it."""

import re

from .reference import BadImage, ImageError
from .tools import ToolError

# Text that must not decide the cause: the errors of mirrors, which come before the registry's own,
# and names, URLs and tags, which may contain any word.
_IRRELEVANT = re.compile(r"\(Mirrors also failed: .*\]\)|\S*/\S*|(?<=reading manifest )\S+")
# How skopeo words an HTTP status when the response has no error code of the distribution spec.
_STATUS = "(?:StatusCode:|HTTP status:|status code from registry|parsing HTTP) "

# Each row has a pattern, its meaning, and whether the error is permanent. The first match is used.
_CAUSES = [
    (f"{_STATUS}(5|408)", "the registry has a problem", False),
    (f"toomanyrequests|too many requests|{_STATUS}429", "the registry limits requests", False),
    ("no space left|disk quota exceeded", "this host's disk is full", False),
    ("digest did not match|digest mismatch|diffid mismatch", "a layer is corrupt", True),
    ("gzip: |flate: |invalid tar header", "a layer is corrupt", True),
    ("does not match provided manifest digest", "its manifest is corrupt", True),
    (
        f"unauthorized|denied:|: denied|resource is denied|authentication required|{_STATUS}40[13]",
        "the registry refused the login",
        True,
    ),
    (f"blob unknown|fetching blob: .*({_STATUS}404|not found)", "a part of it is missing", True),
    (
        f"manifest unknown|name unknown|name not known|no descriptor found|{_STATUS}(404|410)"
        "|unknown: .*not found",
        "there is no such image",
        True,
    ),
    ("no such file", "a part of it is missing", True),
    ("invalid reference format|(name|tag|digest) invalid", "its name is not valid", True),
    # skopeo prints `unknown:` for a status from 400 to 499 that has the registry's own error code.
    (f"{_STATUS}4|: (unknown|unsupported|errors):", "the registry refused the request", True),
    ("image rejected", "this host's signature policy rejects it", True),
    ("x509:|HTTP response to HTTPS", "the registry has no trusted certificate", False),
    ("dial tcp|pinging|did not finish", "the registry cannot be reached", False),
    ("not installed", "this host cannot run containers", False),
]


def explain(error: ToolError, otherwise: ImageError) -> ImageError:
    text = _IRRELEVANT.sub(":", str(error))
    for pattern, meaning, permanent in _CAUSES:
        if re.search(pattern, text, re.IGNORECASE):
            return (BadImage if permanent else ImageError)(f"{meaning} ({error})")
    return otherwise
