"""An IAM role that a job of GitHub Actions assumes, and assumes again whenever its hour is nearly over."""

import os
from typing import Any

import botocore.session
import httpx2
from botocore.credentials import (
    AssumeRoleWithWebIdentityCredentialFetcher,
    CredentialProvider,
    DeferredRefreshableCredentials,
)
from botocore.exceptions import ClientError

from nightbench.base.errors import UploadFailure
from nightbench.base.masking import declare_secret
from nightbench.base.retrying import is_passing_http_error, retried

_PAUSES = (1, 2, 4, 8)


def session_with_role() -> botocore.session.Session:
    """The role of NIGHTBENCH_AWS_ROLE, if that is set, goes before all other credentials."""
    session = botocore.session.get_session()
    if role := os.environ.get("NIGHTBENCH_AWS_ROLE"):
        session.get_component("credential_provider").insert_before("env", _Role(role, session))
    return session


class _Role(CredentialProvider):
    METHOD = "github-actions"

    def __init__(self, role: str, session: Any) -> None:
        self._role = role
        # A trust policy may ask for the name that AWS's own action gives.
        self._fetcher = AssumeRoleWithWebIdentityCredentialFetcher(
            session.create_client, self._identity_token, role, {"RoleSessionName": "GitHubActions"}
        )

    def load(self) -> DeferredRefreshableCredentials:
        return DeferredRefreshableCredentials(self._assume, self.METHOD)

    def _assume(self) -> dict[str, Any]:
        try:
            keys = self._fetcher.fetch_credentials()
        except (ClientError, httpx2.HTTPError) as error:  # else STS's AccessDenied would pass for the bucket's
            raise UploadFailure(f"cannot assume the role {self._role}: {error}") from error
        declare_secret(keys["secret_key"])
        declare_secret(keys["token"])
        return keys

    def _identity_token(self) -> str:
        """A new one each time, as it lasts only minutes."""
        url, bearer = (os.environ.get(f"ACTIONS_ID_TOKEN_REQUEST_{name}") for name in ("URL", "TOKEN"))
        if not (url and bearer):
            raise UploadFailure(f"cannot assume the role {self._role}: that takes a GitHub job with `id-token: write`")

        def request() -> str:
            headers = {"Authorization": f"Bearer {bearer}"}
            response = httpx2.get(f"{url}&audience=sts.amazonaws.com", headers=headers, timeout=30)
            return str(response.raise_for_status().json()["value"])

        declare_secret(token := retried(request, is_passing_http_error, _PAUSES))
        return token
