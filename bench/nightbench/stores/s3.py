"""Any S3 endpoint as a store, with boto3's usual credentials and settings, or a role through GitHub's OIDC."""

import base64
import hashlib
import os
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import boto3
import botocore.session
import httpx2
from boto3.exceptions import Boto3Error
from botocore import credentials
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

from nightbench.base.errors import BadInput, UploadFailure, failing_as
from nightbench.base.masking import declare_secret
from nightbench.base.retrying import is_passing_http_error, retried
from nightbench.guard.client import Guard
from nightbench.model.run import RECORD
from nightbench.stores.base import Fetched, HistoryStore, Item, State

Given = TypeVar("Given")
Found = TypeVar("Found")
_THREADS = 8
_ATTEMPTS, _CONFLICT_PAUSES = 5, (0.25, 0.5, 1, 2)
_ABSENT = ("NoSuchKey", "404")
_LARGE_BYTES = 64 << 20
_MOST_PAGES = 10  # of 1,000 keys. With its logs, a year's history has hundreds
_LIFECYCLE = "Give the bucket a lifecycle rule with AbortIncompleteMultipartUpload, which removes such leftovers"
_TYPES = {".json": "application/json", ".csv": "text/csv", ".txt": "text/plain; charset=utf-8"}
_ADVICE = {
    "NoSuchBucket": "the bucket does not exist. Check its name, or create it",
    "InvalidAccessKeyId": "the access key is unknown there. Check AWS_ACCESS_KEY_ID",
    "SignatureDoesNotMatch": "the secret key is wrong. Check AWS_SECRET_ACCESS_KEY",
    "ExpiredToken": "the credentials have expired",
    "AccessDenied": "access is denied. Check the key, and the bucket's policy for this prefix",
}
_TOKEN_PAUSES = (1, 2, 4, 8)


def _code(error: ClientError) -> str:
    return str(error.response.get("Error", {}).get("Code"))


def _status(error: BaseException) -> int | None:
    return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(error, ClientError) else None


@contextmanager
def _ignoring(*codes: str) -> Iterator[None]:
    try:
        yield
    except ClientError as error:
        if _code(error) not in codes:
            raise


class S3Store(HistoryStore):
    is_bucket = True

    def __init__(self, url: str) -> None:
        self.bucket, _, prefix = url.partition("://")[2].partition("/")
        self.prefix = "/".join(filter(None, prefix.split("/")))
        self.url = f"s3://{self.bucket}/{self.prefix}".rstrip("/")
        if not self.bucket:
            raise BadInput(f"{url} names no bucket. Write s3://BUCKET/PREFIX")

    @cached_property
    def _client(self) -> Any:
        core = botocore.session.get_session()
        if role := os.environ.get("NIGHTBENCH_AWS_ROLE"):  # it goes before all other credentials
            core.get_component("credential_provider").insert_before("env", _Role(role, core))
        session = boto3.session.Session(botocore_session=core)
        if keys := session.get_credentials():
            declare_secret(keys.secret_key)
            declare_secret(keys.token)
        retries: Any = {"mode": "standard"}
        if "AWS_MAX_ATTEMPTS" not in os.environ:
            retries["total_max_attempts"] = _ATTEMPTS
        # Many S3 servers refuse the checksums that boto3 now sends unasked.
        checksums: Any = os.environ.get("AWS_REQUEST_CHECKSUM_CALCULATION") or "when_required"
        config = Config(retries=retries, connect_timeout=10, request_checksum_calculation=checksums)
        return session.client("s3", config=config)

    def _at(self, key: str) -> dict[str, str]:
        return {"Bucket": self.bucket, "Key": f"{self.prefix}/{key}".lstrip("/")}

    @contextmanager
    def _explained(self, doing: str) -> Iterator[None]:
        try:
            with failing_as(UploadFailure, f"{doing} {self}"):
                yield
        except ClientError as error:
            raise UploadFailure(f"cannot {doing} {self}: {_ADVICE.get(_code(error), error)}") from error
        except NoCredentialsError as error:
            advice = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
            raise UploadFailure(f"cannot {doing} {self}: no credentials were found. {advice}") from error
        except (BotoCoreError, Boto3Error, ValueError) as error:
            raise UploadFailure(f"cannot {doing} {self}: {error}") from error

    def _in_parallel(self, doing: str, request: Callable[[Given], Found], each: Iterable[Given]) -> Iterator[Found]:
        """After an error or a signal, the requests that have not begun are dropped."""
        threads = ThreadPoolExecutor(_THREADS)
        try:
            with self._explained(doing):
                assert self._client  # made here, as making one is not thread-safe
                yield from threads.map(request, each)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def check(self, root: str, may_write: bool) -> None:
        with self._explained("upload to"):
            with _ignoring("AccessDenied"):  # a role may write without listing
                self._client.list_objects_v2(Bucket=self.bucket, Prefix=self.prefix, MaxKeys=1)
            if may_write:
                # This takes the right to write, and leaves no object for a database to ingest.
                place = self._at(f"{root}/nightbench-check-{uuid.uuid4().hex}".lstrip("/"))
                upload = self._client.create_multipart_upload(**place)
                try:
                    self._client.abort_multipart_upload(**place, UploadId=upload["UploadId"])
                except ClientError as error:
                    self._runtime.console.warn(
                        f"{self} refused to abort the empty upload that proved our right to write ({_code(error)}). "
                        f"{_LIFECYCLE}, or allow s3:AbortMultipartUpload"
                    )

    def send(self, items: list[Item], title: str, guard: Guard) -> int:
        with self._explained("upload to"):
            if large := next((item.key for item in items if item.size > _LARGE_BYTES), None):
                self._runtime.console.warn(f"{large} goes in parts, which a kill would leave in {self}. {_LIFECYCLE}")
            return sum(self._in_parallel("upload to", self.send_one, items[:-1])) + self.send_one(items[-1])

    def state(self, item: Item) -> State:
        with _ignoring(*_ABSENT, "403", "AccessDenied"):  # a role that may only write is told 403
            found = self._client.head_object(**self._at(item.key))
            stored = {name.lower(): value for name, value in found["Metadata"].items()}
            return State.SAME if stored.get("sha256") == item.sha256 else State.DIFFERENT
        return State.MISSING

    def put(self, item: Item, replace: bool) -> bool:
        place, content_type = self._at(item.key), _TYPES.get(Path(item.key).suffix, "application/octet-stream")
        about: dict[str, object] = {"Metadata": {"sha256": item.sha256}, "ContentType": content_type}
        if item.gzipped:
            about["ContentEncoding"] = "gzip"
        if isinstance(item.content, Path) and item.size > _LARGE_BYTES:
            self._client.upload_file(str(item.content), place["Bucket"], place["Key"], ExtraArgs=about)
            return True
        body = item.read()
        # Every server takes this checksum, and a bucket with Object Lock demands it.
        checksum = base64.b64encode(hashlib.md5(body, usedforsecurity=False).digest()).decode()
        request = partial(self._client.put_object, **place, **about, Body=body, ContentMD5=checksum)
        try:
            # The condition also stops a retry whose first attempt arrived, which a database would ingest twice.
            # 409 is another write to this key at the same moment.
            conditional = request if replace else partial(request, IfNoneMatch="*")
            retried(conditional, lambda error: _status(error) == 409, _CONFLICT_PAUSES)
        except ClientError as error:
            if _status(error) == 412:
                return False
            if _status(error) != 501:
                raise
            request()  # a server without conditional writes
        return True

    def _pages(self, folder: str, **options: str) -> Iterator[dict[str, Any]]:
        start = f"{self._at(folder)['Key'].rstrip('/')}/".lstrip("/")
        with self._explained("read"):
            listing = self._client.get_paginator("list_objects_v2")
            yield from listing.paginate(Bucket=self.bucket, Prefix=start, **options)

    def _key(self, whole: str) -> str:
        return whole.removeprefix(self.prefix).strip("/")

    def _versions_on(self, page: dict[str, Any]) -> dict[str, str]:
        return {self._key(file["Key"]): file["ETag"].strip('"') for file in page.get("Contents", [])}

    def _files(self, folder: str) -> dict[str, str]:
        return {key: version for page in self._pages(folder) for key, version in self._versions_on(page).items()}

    def _all_files_if_few(self, tops: int) -> dict[str, str] | None:
        """Lists the whole store, but gives up as soon as the top folders seen so far promise too many pages."""
        found: dict[str, str] = {}
        for count, page in enumerate(self._pages(""), 1):
            found |= self._versions_on(page)
            passed = len({key.partition("/")[0] for key in found})
            if page["IsTruncated"] and count * tops >= _MOST_PAGES * passed:
                return None
        return found

    def survey(self, folders: Sequence[str]) -> dict[str, str | None]:
        pages = self._pages("", Delimiter="/")
        tops = {self._key(top["Prefix"]) for page in pages for top in page.get("CommonPrefixes", [])}
        records = {f"{top}/{RECORD}" for top in tops.difference(folders)}
        if (every := self._all_files_if_few(len(tops))) is not None:
            return {key: every[key] for key in every if key in records or key.rpartition("/")[0] in folders}
        found: dict[str, str | None] = dict.fromkeys(records)
        for folder in tops.intersection(folders):
            found |= self._files(folder)
        return found

    def versions(self, keys: Sequence[str]) -> dict[str, str]:
        def key_and_version(key: str) -> tuple[str, str] | None:
            with _ignoring(*_ABSENT):
                return key, self._client.head_object(**self._at(key))["ETag"].strip('"')
            return None

        return dict(filter(None, self._in_parallel("read", key_and_version, keys)))

    def keys(self, folders: Sequence[str]) -> list[str]:
        return [key for found in self._in_parallel("read", self._files, folders) for key in found]

    def fetch(self, keys: Sequence[str], into: Path) -> Iterator[Fetched]:
        ended = threading.Event()

        def download(number: int) -> Fetched | None:
            with _ignoring(*_ABSENT):
                found = self._client.get_object(**self._at(keys[number]))
                with (path := into / str(number)).open("wb") as file:
                    for chunk in found["Body"].iter_chunks(1 << 16):
                        if ended.is_set():
                            return None
                        file.write(chunk)
                return Fetched(keys[number], found["ETag"].strip('"'), path)
            return None

        try:
            yield from filter(None, self._in_parallel("read", download, range(len(keys))))
        finally:
            ended.set()

    def delete(self, keys: Sequence[str]) -> None:
        """One by one, as servers disagree about the checksum that deleting many in one request needs."""
        list(self._in_parallel("delete from", lambda key: self._client.delete_object(**self._at(key)), keys))


class _Role(credentials.CredentialProvider):
    """An IAM role that a job of GitHub Actions assumes, and assumes again whenever its hour is nearly over."""

    METHOD = "github-actions"

    def __init__(self, role: str, session: Any) -> None:
        self._role = role
        # A trust policy may ask for the name that AWS's own action gives.
        self._fetcher = credentials.AssumeRoleWithWebIdentityCredentialFetcher(
            session.create_client, self._identity_token, role, {"RoleSessionName": "GitHubActions"}
        )

    def load(self) -> credentials.DeferredRefreshableCredentials:
        return credentials.DeferredRefreshableCredentials(self._assume, self.METHOD)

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

        declare_secret(token := retried(request, is_passing_http_error, _TOKEN_PAUSES))
        return token
