"""A case's evidence: what one call ran, and under which settings. It lies beside the case's log."""

import gzip
import json
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from nightbench.base import files
from nightbench.base.masking import mask_document
from nightbench.model.evidence import PROFILE
from nightbench.model.run import CaseRecord

FORMAT = 1
FILE = "evidence.json.gz"
TRAIL = "evidence-trail.json.gz"
MOST_BYTES = 50_000
_VARIABLE = "NIGHTBENCH_EVIDENCE_FILE"
NONE_WANTED = {_VARIABLE: ""}
_RAW = f".evidence{files.PARTIAL_SUFFIX}"
# Lists that are cut short until the file fits: what only a report shows, and then the smallest rows.
_DISPENSABLE = (("timeline", "code", "sources", "kernel_code"), ("operators", "functions", "symbols", "kernels"))


def variables(folder: Path) -> dict[str, str]:
    """Asks a case's process for evidence. `folder` holds the case's log."""
    return {_VARIABLE: str(folder / _RAW)}


def may_have_broken_the_case(folder: Path) -> bool:
    """Whether the process began a profile that it did not finish. The profiler can crash, or spend the timeout."""
    return PROFILE in (files.read_json_object(folder / _RAW) or {}).get("lacks", ())


def keep(folder: Path) -> None:
    """After the case's process has ended: masks what it wrote, if anything, and fits it into the limit."""
    raw = folder / _RAW
    with suppress(OSError):
        try:
            (folder / FILE).unlink(missing_ok=True)  # of an interrupted attempt
            if (evidence := files.read_json_object(raw)) and (packed := _fitted(mask_document(evidence))):
                raw.write_bytes(packed)
                raw.replace(folder / FILE)
        finally:
            raw.unlink(missing_ok=True)


def keep_trail(folder: Path, trail: dict[str, Any]) -> None:
    with suppress(OSError):
        (folder / TRAIL).write_bytes(_packed(mask_document({"format": FORMAT, **trail})))


def _packed(value: object) -> bytes:
    return gzip.compress(json.dumps(value, separators=(",", ":")).encode(), compresslevel=6, mtime=0)


def _fitted(evidence: dict[str, Any]) -> bytes | None:
    if len(_packed(evidence.get("call_graph"))) > MOST_BYTES // 2:
        del evidence["call_graph"]  # a part of it would give wrong counts
    packed = _packed(evidence)
    for keys in _DISPENSABLE:
        while len(packed) > MOST_BYTES and (filled := [key for key in keys if evidence.get(key)]):
            largest = max(filled, key=lambda key: len(_packed(evidence[key])))
            evidence[largest] = evidence[largest][: len(evidence[largest]) * 2 // 3]
            evidence["shortened"] = sorted({*evidence.get("shortened", ()), largest})
            packed = _packed(evidence)
    return packed if len(packed) <= MOST_BYTES else None


def place_of(case: CaseRecord, file: str = FILE) -> str | None:
    """Where in its run the case's evidence lies, if it has any."""
    return (Path(case.log).parent / file).as_posix() if case.log else None


def read(path: Path) -> dict[str, Any] | None:
    """None where it is missing, damaged or of another format."""
    with suppress(EOFError, zlib.error):
        evidence = files.read_json_object(path, lambda packed: json.loads(gzip.decompress(packed)))
        return evidence if evidence and evidence.get("format") == FORMAT else None
    return None
