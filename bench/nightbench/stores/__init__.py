"""Places that files are sent to. A new store is a file here, and a line below."""

import pkgutil
import re

from nightbench.base.errors import BadInput
from nightbench.stores.base import Store

# By the URL's scheme. Imported on use, as their libraries are slow to load.
_STORES = {"file": "folder:FolderStore", "s3": "s3:S3Store", "hf": "hub:HubStore", "git:": "branch:BranchStore"}


def open_store(url: str) -> Store:
    found = re.match(r".*?(?=://)|git:", url)
    scheme = found[0].lower() if found else "file"
    if scheme not in _STORES or re.search(r"(^|/)(s3|hf):/?[^/]", url):
        forms = "a folder, git:BRANCH, s3://BUCKET/PREFIX or hf://datasets/OWNER/NAME"
        raise BadInput(f"cannot upload to {url}: give {forms}")
    store: Store = pkgutil.resolve_name(f"{__name__}.{_STORES[scheme]}")(url)
    return store
