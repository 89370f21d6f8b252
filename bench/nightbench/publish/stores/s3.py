"""Any S3 endpoint as a store, with boto3's usual credentials and settings."""

import base64
import hashlib
import os
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import boto3
from boto3.exceptions import Boto3Error
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

from nightbench import files
from nightbench.errors import BadInput, UploadFailure, failing_as
from nightbench.guard.client import Guard
from nightbench.masking import declare_secret
from nightbench.publish.items import Item
from nightbench.publish.stores.base import KeyByKeyStore, State

THREADS = 8
_ATTEMPTS = 5
_LARGE_BYTES = 64 << 20
_TYPES = {".json": "application/json", ".csv": "text/csv", ".txt": "text/plain; charset=utf-8"}
_ADVICE = {
    "NoSuchBucket": "the bucket does not exist. Check its name, or create it",
    "InvalidAccessKeyId": "the access key is unknown there. Check AWS_ACCESS_KEY_ID",
    "SignatureDoesNotMatch": "the secret key is wrong. Check AWS_SECRET_ACCESS_KEY",
    "ExpiredToken": "the credentials have expired",
    "AccessDenied": "access is denied. Check the key, and the bucket's policy for this prefix",
}


def _code(error: ClientError) -> str:
    return str(error.response.get("Error", {}).get("Code"))


def _status(error: ClientError) -> int:
    return int(error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))


class S3Store(KeyByKeyStore):
    is_bucket = True

    def __init__(self, url: str) -> None:
        self.bucket, _, prefix = url.partition("://")[2].partition("/")
        self.prefix = "/".join(filter(None, prefix.split("/")))
        if not self.bucket:
            raise BadInput(f"{url} names no bucket. Write s3://BUCKET/PREFIX")

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.prefix}".rstrip("/")

    @cached_property
    def _client(self) -> Any:
        session = boto3.session.Session()
        if credentials := session.get_credentials():
            declare_secret(credentials.secret_key)
            declare_secret(credentials.token)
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

    def check(self, root: str, may_write: bool) -> None:
        with self._explained("upload to"):
            try:
                self._client.list_objects_v2(Bucket=self.bucket, Prefix=self.prefix, MaxKeys=1)
            except ClientError as error:
                if _code(error) != "AccessDenied":  # a role may write without listing
                    raise
            if may_write:
                # This takes the right to write, and leaves no object for a database to ingest.
                place = self._at(f"{root}/nightbench-check-{uuid.uuid4().hex}".lstrip("/"))
                upload = self._client.create_multipart_upload(**place)
                with suppress(ClientError):
                    self._client.abort_multipart_upload(**place, UploadId=upload["UploadId"])

    def send(self, items: list[Item], title: str, guard: Guard) -> int:
        with self._explained("upload to"), pool() as threads:
            assert self._client  # made here, as making one is not thread-safe
            sent = sum(threads.map(lambda item: self.send_one(item, guard), items[:-1]))
            return sent + self.send_one(items[-1], guard)

    def state(self, item: Item) -> State:
        try:
            found = self._client.head_object(**self._at(item.key))
        except ClientError as error:
            if _status(error) in (403, 404):  # a role that may only write is told 403
                return "missing"
            raise
        stored = {name.lower(): value for name, value in found["Metadata"].items()}
        return "same" if stored.get("sha256") == item.sha256 else "different"

    def put(self, item: Item, replace: bool, guard: Guard) -> bool:
        place = self._at(item.key)
        about: dict[str, Any] = {"Metadata": {"sha256": item.sha256}}
        about["ContentType"] = _TYPES.get(Path(item.key).suffix, "application/octet-stream")
        about |= {"ContentEncoding": "gzip"} if item.gzipped else {}
        if isinstance(item.content, Path) and item.size > _LARGE_BYTES:
            self._client.upload_file(str(item.content), place["Bucket"], place["Key"], ExtraArgs=about)
            return True
        about["Body"] = item.content if isinstance(item.content, bytes) else item.content.read_bytes()
        # Every server takes this one, and a bucket with Object Lock demands it.
        about["ContentMD5"] = base64.b64encode(hashlib.md5(about["Body"], usedforsecurity=False).digest()).decode()
        if replace:
            self._client.put_object(**place, **about)
            return True
        return self._put_if_absent(place | about)

    def _put_if_absent(self, request: dict[str, Any], attempts: int = _ATTEMPTS) -> bool:
        """The condition also stops a retry whose first attempt arrived, which a database would ingest twice."""
        try:
            self._client.put_object(**request, IfNoneMatch="*")
        except ClientError as error:
            if _status(error) == 412:
                return False
            if _status(error) == 409 and attempts > 1:  # another write to this key at the same moment
                time.sleep(1)
                return self._put_if_absent(request, attempts - 1)
            if _status(error) != 501:
                raise
            self._client.put_object(**request)  # a server without conditional writes
        return True

    def names(self, folder: str = "", deep: bool = False) -> list[str]:
        """The names of the folders in `folder`; with `deep`, of all the files below it."""
        start = f"{self._at(folder)['Key'].rstrip('/')}/".lstrip("/")
        field, key, options = ("Contents", "Key", {}) if deep else ("CommonPrefixes", "Prefix", {"Delimiter": "/"})
        with self._explained("read"):
            pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket, Prefix=start, **options)
            return [found[key].removeprefix(start).rstrip("/") for page in pages for found in page.get(field, [])]

    def get(self, key: str, target: Path) -> bool:
        partial = files.partial_name(target)
        with self._explained("read"):
            try:
                body = self._client.get_object(**self._at(key))["Body"]
                target.parent.mkdir(parents=True, exist_ok=True)
                with partial.open("wb") as file:
                    file.writelines(body.iter_chunks(1 << 20))
                partial.replace(target)
            except ClientError as error:
                if _code(error) == "NoSuchKey":
                    return False
                raise
            finally:
                partial.unlink(missing_ok=True)
        return True


@contextmanager
def pool() -> Iterator[ThreadPoolExecutor]:
    """After an error or a signal, what has not begun is dropped."""
    threads = ThreadPoolExecutor(THREADS)
    try:
        yield threads
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
