"""SeaweedFS, a real S3 server, on loopback."""

import json
import socket
import subprocess
import uuid
from contextlib import ExitStack

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from support.needs import program
from support.project import wait_until

ADMIN, WRITER, READER = ((name, f"{name}-secret-key") for name in ("admin", "writer", "reader"))


def _free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class S3Server:
    def __init__(self, folder):
        self.folder, self.weed = folder, program("weed")
        ports = _free_ports(8)
        names = [f"-{part}.port{grpc}" for part in ("s3", "master", "volume", "filer") for grpc in ("", ".grpc")]
        self.port_flags = [f"{name}={port}" for name, port in zip(names, ports, strict=True)]
        self.url = f"http://127.0.0.1:{ports[0]}"
        rights = {ADMIN: ["Admin", "Read", "Write", "List"], WRITER: ["Write"], READER: ["Read", "List"]}
        identities = [
            {"name": key, "credentials": [{"accessKey": key, "secretKey": secret}], "actions": actions}
            for (key, secret), actions in rights.items()
        ]
        (folder / "s3.json").write_text(json.dumps({"identities": identities}))
        config = Config(retries={"total_max_attempts": 1}, request_checksum_calculation="when_required")
        self.client = boto3.client(
            "s3",
            "us-east-1",
            endpoint_url=self.url,
            aws_access_key_id=ADMIN[0],
            aws_secret_access_key=ADMIN[1],
            config=config,
        )

    def start(self):
        flags = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-dir=.", "-s3", "-s3.config=s3.json", "-s3.port.iceberg=0"]
        flags += ["-volume.max=1000", "-master.volumeSizeLimitMB=16", "-volume.minFreeSpace=0", "-master.raftHashicorp"]
        flags += ["-master.telemetry=false"]
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(
                [self.weed, "server", *flags, *self.port_flags], cwd=self.folder, stdout=log, stderr=log
            )
        wait_until(self._takes_writes, 120)

    def _takes_writes(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        try:
            if not self.client.list_buckets()["Buckets"]:
                self.client.create_bucket(Bucket="ready")
            return self.client.put_object(Bucket="ready", Key="ready", Body=b"1")
        except (BotoCoreError, ClientError):
            return False

    def stop(self):
        self.process.kill()
        self.process.wait()

    def variables(self, identity=ADMIN):
        return {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": identity[0],
            "AWS_SECRET_ACCESS_KEY": identity[1],
            "AWS_CONFIG_FILE": "/dev/null",
            "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
        }

    def new_bucket(self):
        name = f"b{uuid.uuid4().hex[:12]}"
        self.client.create_bucket(Bucket=name)
        return Bucket(self, name)


class Bucket:
    def __init__(self, server, name):
        self.server, self.name, self.url = server, name, f"s3://{name}"

    def names(self):
        pages = self.server.client.get_paginator("list_objects_v2").paginate(Bucket=self.name)
        return [found["Key"] for page in pages for found in page.get("Contents", [])]

    def get(self, key):
        return self.server.client.get_object(Bucket=self.name, Key=key)

    def read(self, key):
        return self.get(key)["Body"].read()
