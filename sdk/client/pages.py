"""The status pages."""

from urllib.parse import urljoin

from ...schemas.views.sign_in import SignInLink, SingleSignOn
from .transport import Resource


class Pages(Resource):
    def sign_in_link(self, page: str = "/") -> SignInLink:
        """Returns a link that signs one browser in with this client's rights, and opens `page`."""
        link = self._api.post(SignInLink, "/sign-in-links", {"page": page})
        return link.model_copy(update={"url": f"{self._api.address}{link.url}"})

    def single_sign_on_url(self) -> str:
        """Where a browser begins to sign in. Raises `NotFound` if there is no single sign-on."""
        url = self._api.get(SingleSignOn, "/single-sign-on").url
        return urljoin(self._api.address, url)
