"""Puts the page together."""

import base64
import hashlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nightbench.guard.runtime import Runtime
from nightbench.history.store import timestamp
from nightbench.judge.incidents import Incident
from nightbench.judge.night import Checked, Checker
from nightbench.report.page.cases import Cases
from nightbench.report.page.night import describe_environments, describe_incident
from nightbench.report.page.packing import encoded
from nightbench.report.verdicts import tally

_ASSETS = Path(__file__).parents[1] / "assets"


def render_page(
    checker: Checker,
    checks: Sequence[Checked],
    incidents: Sequence[tuple[Incident, Mapping[str, Any]]],
    comparisons: Sequence[Mapping[str, Any]],
    runtime: Runtime,
) -> str:
    """Each incident comes with what `triage` found of it."""
    cases = Cases(checker, checks)
    data = cases.as_json(runtime) | {
        "written": timestamp(),
        "tally": tally([checked.verdict for checked in checks if checked.newest.line is None]),
        "environments": describe_environments(checker, cases),
        "incidents": [describe_incident(incident, found, cases) for incident, found in incidents],
        "comparisons": comparisons,
    }
    script = _script()
    style = "".join(path.read_text("utf-8") for path in sorted(_ASSETS.glob("*.css")))
    allowed = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    template = (_ASSETS / "page.html").read_text("utf-8")
    return template.format(style=style, data=encoded(data), script=script, script_hash=allowed)


def _script() -> str:
    """The modules become one, so their top-level names must differ. Only main.js does anything as it loads."""
    paths = sorted(_ASSETS.glob("*.js"), key=lambda path: (path.name == "main.js", path.name))
    return "".join(re.sub(r"(?m)^import [^;]+;\n", "", path.read_text("utf-8")) for path in paths)
