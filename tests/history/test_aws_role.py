"""A role through GitHub's OIDC. One stand-in is GitHub's token service, STS and S3."""

import json
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qsl

import pytest

from nightbench.base.masking import mask
from nightbench.stores.base import Item
from nightbench.stores.s3 import S3Store
from support.in_process import inside
from support.servers import Server

pytestmark = pytest.mark.in_process
ROLE = "arn:aws:iam::123456789012:role/nightly"


class Services(Server):
    def __init__(self, folder):
        super().__init__(folder)
        self.tokens, self.assumed, self.signed_with = 0, [], []
        self.minutes_left, self.trusts = 60, True

    def answer(self, request, path):
        if path == "token":
            asked = (request.headers["Authorization"], request.path.partition("?")[2])
            if asked != ("Bearer of-the-job", "api-version=2.0&audience=sts.amazonaws.com"):
                return request.reply(401)
            self.tokens += 1
            return request.reply(200, json.dumps({"value": f"identity-{self.tokens}"}).encode())
        if path != "sts":
            self.signed_with.append(request.headers["X-Amz-Security-Token"])
            return request.reply(404)
        form = dict(parse_qsl(request.rfile.read(int(request.headers["Content-Length"])).decode()))
        if not self.trusts or int(form.get("DurationSeconds", 3600)) > 3600:
            return request.reply(403, b"<ErrorResponse><Error><Code>AccessDenied</Code></Error></ErrorResponse>")
        self.assumed.append((form["RoleArn"], form["WebIdentityToken"]))
        end = (datetime.now(UTC) + timedelta(minutes=self.minutes_left)).isoformat()
        keys = "<AccessKeyId>ASIA</AccessKeyId><SecretAccessKey>of-the-role</SecretAccessKey>"
        keys += f"<SessionToken>session-{len(self.assumed)}</SessionToken><Expiration>{end}</Expiration>"
        result = "AssumeRoleWithWebIdentityResult"
        return request.reply(200, f"<R><{result}><Credentials>{keys}</Credentials></{result}></R>".encode())


@pytest.fixture
def services(project):
    server = Services(project.folder / "services")
    project.env |= {
        "NIGHTBENCH_AWS_ROLE": ROLE,
        "ACTIONS_ID_TOKEN_REQUEST_URL": f"{server.url}/token?api-version=2.0",
        "ACTIONS_ID_TOKEN_REQUEST_TOKEN": "of-the-job",
        "AWS_ENDPOINT_URL": server.url,
        "AWS_ENDPOINT_URL_STS": f"{server.url}/sts",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    project.env |= dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), "/dev/null")
    project.env |= dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"), "of-the-action")
    yield server
    server.close()


def test_a_session_near_its_end_is_renewed_with_a_new_token_and_a_fresh_one_is_kept(project, services):
    store, item = S3Store("s3://bucket"), Item("key", b"")
    with inside(project):
        services.minutes_left = 5
        store.state(item)
        old, services.minutes_left = len(services.assumed), 60
        store.state(item)
        store.state(item)
        assert services.signed_with == [f"session-{old}", f"session-{old + 1}", f"session-{old + 1}"]
        assert services.assumed[-1] == (ROLE, f"identity-{services.tokens}")
        assert mask(f"{services.signed_with[-1]} {services.assumed[-1][1]}") == "*** ***"


def test_with_no_role_the_usual_keys_are_used(project, services):
    project.env["NIGHTBENCH_AWS_ROLE"] = ""
    with inside(project):
        S3Store("s3://bucket").state(Item("key", b""))
    assert (services.signed_with, services.tokens) == (["of-the-action"], 0)


@pytest.mark.parametrize(
    ("bearer", "message"), [("", "id-token: write"), ("old", "401"), ("of-the-job", "AccessDenied")]
)
def test_a_role_that_cannot_be_assumed_is_found_before_the_benchmark(project, services, bearer, message):
    project.env["ACTIONS_ID_TOKEN_REQUEST_TOKEN"], services.trusts = bearer, False
    project.bench(*project.script_suite("quick", ""), "--upload=s3://bucket").expect(7, "cannot assume", message)
    assert not project.results.exists()
