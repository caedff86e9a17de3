"""Links that sign a browser in to the pages."""

from fastapi import APIRouter

from ...schemas.views.sign_in import MakeSignInLink, SignInLink
from ...store.directory import sign_in_links
from .common import SessionDep

router = APIRouter(tags=["tokens"])


@router.post("/sign-in-links")
async def make_sign_in_link(session: SessionDep, body: MakeSignInLink | None = None) -> SignInLink:
    """It works once, within ten minutes, and gives the browser this token's rights."""
    return await session.change(sign_in_links.make, body.page if body else "/")
