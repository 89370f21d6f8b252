"""Puts the page together."""

import base64
import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

from nightbench.guard.runtime import Runtime
from nightbench.history.store import timestamp
from nightbench.judge.night import Night
from nightbench.report.page.cases import Cases
from nightbench.report.page.night import describe_environments, describe_incident
from nightbench.report.page.packing import encoded
from nightbench.report.verdicts import tally

_ASSETS = Path(__file__).parents[1] / "assets"


def render_page(night: Night, comparisons: Sequence[object], runtime: Runtime) -> str:
    cases = Cases(night)
    data = cases.as_json(runtime) | {
        "written": timestamp(),
        "tally": tally([checked.verdict for checked in night.checks if not checked.line.branch]),
        "environments": describe_environments(night, cases),
        "incidents": [describe_incident(incident, night, cases) for incident in night.shown],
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
