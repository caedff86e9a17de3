"""The style sheets and scripts. They are public, and all are served from here."""

from functools import cache
from hashlib import sha256
from pathlib import Path

from fastapi import APIRouter, HTTPException, Response

router = APIRouter()

_FOLDER = Path(__file__).with_name("static")
_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


@cache
def _files() -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in _FOLDER.iterdir() if path.is_file()}


@cache
def asset_url(name: str) -> str:
    """The URL changes with the file's content, so browsers may cache the file forever."""
    return f"/static/{name}?v={sha256(_files()[name]).hexdigest()[:10]}"


@router.get("/static/{name}")
async def asset(name: str) -> Response:
    if name not in _files():
        raise HTTPException(404)
    headers = {"Cache-Control": "max-age=31536000, immutable", "X-Content-Type-Options": "nosniff"}
    return Response(_files()[name], 200, headers, _TYPES.get(Path(name).suffix, "text/plain"))
