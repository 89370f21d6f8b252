"""Where files can go. A new store is a file here and a line below."""

import importlib
import re

from nightbench.base.errors import BadInput
from nightbench.stores.base import Store

# By the URL's scheme. Imported on use, as their libraries are slow to load.
_STORES = {"file": "folder.FolderStore", "s3": "s3.S3Store", "hf": "hub.HubStore", "git:": "branch.BranchStore"}


def open_store(url: str) -> Store:
    scheme = url.partition("://")[0].lower() if "://" in url else "git:" if url.startswith("git:") else "file"
    if scheme not in _STORES or re.search(r"(^|/)(s3|hf):/?[^/]", url):
        raise BadInput(
            f"cannot upload to {url}: give a folder, git:BRANCH, s3://BUCKET/PREFIX or hf://datasets/OWNER/NAME"
        )
    module, _, name = _STORES[scheme].partition(".")
    store: Store = getattr(importlib.import_module(f"{__name__}.{module}"), name)(url)
    return store
