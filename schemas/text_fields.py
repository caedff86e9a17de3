"""Text fields with a fixed format, because a host passes them to the kernel or to a tool."""

import re
from pathlib import PurePosixPath
from typing import Annotated

from pydantic import AfterValidator

from .mistakes import quoted, suggest
from .units import KIB, Text, parse_bytes

SIGNALS = ("TERM", "INT", "QUIT", "HUP", "USR1", "USR2", "WINCH", "ALRM", "ABRT", "PWR", "KILL")

CAPABILITIES = (
    *("AUDIT_CONTROL", "AUDIT_READ", "AUDIT_WRITE", "BLOCK_SUSPEND", "BPF", "CHECKPOINT_RESTORE"),
    *("CHOWN", "DAC_OVERRIDE", "DAC_READ_SEARCH", "FOWNER", "FSETID", "IPC_LOCK", "IPC_OWNER"),
    *("KILL", "LEASE", "LINUX_IMMUTABLE", "MAC_ADMIN", "MAC_OVERRIDE", "MKNOD", "NET_ADMIN"),
    *("NET_BIND_SERVICE", "NET_BROADCAST", "NET_RAW", "PERFMON", "SETFCAP", "SETGID", "SETPCAP"),
    *("SETUID", "SYSLOG", "SYS_ADMIN", "SYS_BOOT", "SYS_CHROOT", "SYS_MODULE", "SYS_NICE"),
    *("SYS_PACCT", "SYS_PTRACE", "SYS_RAWIO", "SYS_RESOURCE", "SYS_TIME", "SYS_TTY_CONFIG"),
    "WAKE_ALARM",
)

_CONTROL = re.compile("[\x00-\x1f\x7f]")
_KERNEL_FOLDERS = ("proc", "sys", "dev")
# Linux refuses to start a program with an argument or a variable of 128 KiB.
_MAX_ARGUMENT_BYTES = 127 * KIB

_LOCAL_TRANSPORTS = ("oci", "docker-archive")
_OTHER_TRANSPORTS = (
    *("atomic", "containers-storage", "dir", "docker-daemon"),
    *("oci-archive", "ostree", "sif", "tarball"),
)
_REGISTRY = r"(?:[A-Za-z0-9][A-Za-z0-9.-]*|\[[0-9A-Fa-f:]+\])(?::[0-9]{1,5})?"
_COMPONENT = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
_REGISTRY_IMAGE = (
    rf"(?:{_REGISTRY}/)?{_COMPONENT}(?:/{_COMPONENT})*"
    r"(?::[A-Za-z0-9_][A-Za-z0-9_.-]{0,127})?(?:@sha256:[0-9a-f]{64})?"
)


def _form(pattern: str, complaint: str, max_length: int = 255) -> AfterValidator:
    matches = re.compile(pattern).fullmatch

    def check(text: str) -> str:
        if len(text) > max_length:
            raise ValueError(f"{quoted(text)} is longer than {max_length} characters")
        if not matches(text):
            raise ValueError(f"{quoted(text)} {complaint}")
        return text

    return AfterValidator(check)


def _check_argument(text: str) -> str:
    if len(text.encode()) > _MAX_ARGUMENT_BYTES:
        raise ValueError("is longer than 127 KiB, which Linux cannot pass on: put it in `files`")
    return text


def _check_ids(text: str) -> str:
    if any(part.isdigit() and int(part) >= 2**32 - 1 for part in text.split(":")):
        raise ValueError(f"{quoted(text)} holds an id that is too large")
    return text


def _check_signal(text: str) -> str:
    name = text.upper().removeprefix("SIG")
    if name not in SIGNALS:
        raise ValueError(f"{quoted(text)} is not a signal's name: {suggest(name, SIGNALS)}")
    return name


def _check_capability(text: str) -> str:
    name = text.upper().removeprefix("CAP_")
    if name not in ("ALL", *CAPABILITIES):
        raise ValueError(f"{quoted(text)} is not a capability: {suggest(name, CAPABILITIES)}")
    return name


def _check_path(text: str) -> str:
    if not text or _CONTROL.search(text):
        raise ValueError(f"{quoted(text)} is not a path")
    parts = text.split("/")
    if ".." in parts:
        raise ValueError(f"{quoted(text)} leads outside its folder: write it without `..`")
    if len(text) > 1024 or any(len(part.encode()) > 255 for part in parts):
        raise ValueError("a path may have 1,024 characters, and each of its parts 255 bytes")
    return text


def _check_absolute(text: str) -> str:
    if not text.startswith("/"):
        raise ValueError(f"{quoted(text)} must be an absolute path, starting with /")
    return text


def _check_not_reserved(text: str) -> str:
    parts = path_parts(text)
    if not parts or (text.startswith("/") and parts[0] in _KERNEL_FOLDERS):
        raise ValueError(f"{quoted(text)} is reserved: use a path outside /, /proc, /sys and /dev")
    return text


def _check_not_folder(text: str) -> str:
    if text.rpartition("/")[2] in ("", "."):
        raise ValueError(f"{quoted(text)} is a folder: end it with the file's name")
    return text


def path_parts(text: str) -> tuple[str, ...]:
    """Splits a path into parts, so that two spellings of one path compare equal."""
    return PurePosixPath(text.lstrip("/")).parts


def _check_image(text: str) -> str:
    transport, colon, rest = text.partition(":")
    if len(text) > 1024:
        raise ValueError("an image's reference may have 1,024 characters")
    if colon and transport in _LOCAL_TRANSPORTS:
        if not re.match("/[^/]", rest) or _CONTROL.search(rest):
            raise ValueError(f"{quoted(text)} needs an absolute path, as in {transport}:/srv/app")
    elif rest.startswith("//"):
        raise ValueError(f"leave the scheme out: did you mean {quoted(rest[2:])}?")
    elif colon and transport in _OTHER_TRANSPORTS:
        raise ValueError(
            f"{transport}: is not supported: use a registry, oci:PATH:TAG or docker-archive:PATH"
        )
    elif not re.fullmatch(_REGISTRY_IMAGE, text):
        raise ValueError(
            f"{quoted(text)} is not an image: write it like registry.example.com/team/app:1.4 "
            "(the name in lower case), oci:PATH:TAG or docker-archive:PATH"
        )
    return text


def _check_page_size(text: str) -> str:
    size = parse_bytes(text)
    if size < 64 * KIB or size.bit_count() != 1:
        raise ValueError(f"{quoted(text)} is not the size of a huge page: use one like 2Mi or 1Gi")
    return text


_ACCOUNT = r"[A-Za-z0-9_][A-Za-z0-9_.-]*"

Argument = Annotated[Text, AfterValidator(_check_argument)]
EnvName = Annotated[
    Text,
    _form(
        r"[A-Za-z_][A-Za-z0-9_.-]*",
        "is not a variable's name: start with a letter or _, then use letters, digits, _ . and -",
    ),
]
FileMode = Annotated[Text, _form(r"(0o?)?[0-7]{3}", "is not a mode: write it like 0644 or 0755")]
User = Annotated[
    Text,
    _form(rf"{_ACCOUNT}(:{_ACCOUNT})?", "is not a user: write USER or USER:GROUP, by name or id"),
    AfterValidator(_check_ids),
]
Address = Annotated[
    Text,
    _form(
        r"[A-Za-z0-9_][A-Za-z0-9_.-]*|[0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:.]*",
        "is not an address: use an IP address or a DNS name, without a port",
    ),
]
Signal = Annotated[Text, AfterValidator(_check_signal)]
Capability = Annotated[Text, AfterValidator(_check_capability)]
HOST_NAME = r"[a-z0-9_][a-z0-9_-]*(\.[a-z0-9_][a-z0-9_-]*)*"
Alias = Annotated[
    Text,
    _form(
        rf"(?![0-9.]*$){HOST_NAME}",
        "is not a host name: use lower-case letters, digits, _ . and -, and not only digits",
        200,
    ),
]
HeaderName = Annotated[Text, _form(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+", "is not a header's name")]
Image = Annotated[Text, AfterValidator(_check_image)]
UrlPath = Annotated[
    Text,
    _form(
        r"/[!-~]*",
        "is not a URL's path: write it like /ready, with spaces and accents percent-encoded",
        2048,
    ),
]

_Path = Annotated[Text, AfterValidator(_check_path)]
HostPath = Annotated[_Path, AfterValidator(_check_absolute)]
MountPath = Annotated[HostPath, AfterValidator(_check_not_reserved)]
FilePath = Annotated[_Path, AfterValidator(_check_not_folder), AfterValidator(_check_not_reserved)]

LabelKey = Annotated[Text, _form("[^\x00-\x1f\x7f]+", "is not a label's name: use one line")]
Line = Annotated[Text, _form("[^\x00-\x08\x0a-\x1f\x7f]*", "must be one line of text", 4096)]
Labels = dict[LabelKey, Line]

SysctlName = Annotated[
    Text,
    _form(
        r"[a-z][a-z0-9_]*(\.[A-Za-z0-9_-]+)+",
        "is not a sysctl's name: write it with dots, like net.core.somaxconn",
    ),
]
PageSize = Annotated[Text, AfterValidator(_check_page_size)]
Governor = Annotated[Text, _form("[a-z_]+", "is not a governor: use one like performance")]
KernelArgument = Annotated[
    Text,
    _form(
        r"[A-Za-z0-9_][A-Za-z0-9_.-]*(=[A-Za-z0-9_.,:/=+@^-]*)?",
        "is not one kernel argument: write NAME or NAME=VALUE, without spaces or shell characters",
    ),
]
