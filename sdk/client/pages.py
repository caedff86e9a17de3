"""The status pages."""

from ...schemas.views.sign_in import SignInLink
from .transport import Resource


class Pages(Resource):
    def sign_in_link(self, page: str = "/") -> SignInLink:
        """Returns a link that signs one browser in with this client's rights, and opens `page`."""
        link = self._api.post(SignInLink, "/sign-in-links", {"page": page})
        return link.model_copy(update={"url": f"{self._api.address}{link.url}"})
