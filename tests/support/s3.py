"""SeaweedFS, a real S3 server, on loopback."""

import itertools
import json
import math
import os
import re
import select
import socket
import socketserver
import subprocess
import threading
import time
import uuid
from contextlib import suppress

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from support.needs import program
from support.project import wait_until

ADMIN, WRITER, READER = ((name, f"{name}-secret-key") for name in ("admin", "writer", "reader"))


# Below the ports that the kernel hands out, so that no other test's server takes one before weed has bound it.
_PORTS = itertools.count(20_000 + 100 * (os.getpid() % 100))


def _is_free(port):
    with suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
    return False


class S3Server:
    def __init__(self, folder):
        self.folder, self.weed = folder, program("weed")
        ports = list(itertools.islice(filter(_is_free, _PORTS), 8))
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

    def put(self, key, content):
        self.server.client.put_object(Bucket=self.name, Key=key, Body=content)

    def delete(self, key):
        self.server.client.delete_object(Bucket=self.name, Key=key)

    def read(self, key):
        return self.get(key)["Body"].read()


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        tally = self.server
        with socket.create_connection(tally.target) as server, suppress(ConnectionError):
            while True:
                source = select.select([self.request, server], [], [])[0][0]
                if not (chunk := source.recv(1 << 16)) or tally.requests >= tally.stops_after:
                    return
                with tally.counting:
                    if source is server:
                        tally.bytes += len(chunk)
                    else:
                        tally.requests += bool(re.match(rb"[A-Z]+ /\S* HTTP/1", chunk))
                if source is server:
                    time.sleep(tally.pause)
                (self.request if source is server else server).sendall(chunk)


class Tally(socketserver.ThreadingTCPServer):
    """Stands before the server, and counts the requests and the bytes of the answers.

    A `pause` slows the answers. After `stops_after` requests it drops every connection, as a server that has died.
    """

    daemon_threads = True

    def __init__(self, server):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.target = ("127.0.0.1", int(server.url.rpartition(":")[2]))
        self.url, self.counting = f"http://127.0.0.1:{self.server_address[1]}", threading.Lock()
        self.requests = self.bytes = self.pause = 0
        self.stops_after = math.inf
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
