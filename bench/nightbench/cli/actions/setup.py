"""The `init` and `schema` tasks."""

import json
import re
from typing import Any

from nightbench.cli.lifecycle import Call
from nightbench.errors import BadInput, failing_as, suggest
from nightbench.starter import existing, lines_to_add, starter_files


def complete_flags(flags: dict[str, Any]) -> dict[str, Any]:
    return flags | {"plan": True} if "kind" in flags else flags  # a schema needs no journal


def init(call: Call) -> None:
    root, console = call.runtime.settings.root, call.runtime.console
    wanted = starter_files(call.flags["workflow"])
    present = {target: found for target in wanted if (found := existing(target, root))}
    new = {target: text for target, text in wanted.items() if target not in present}
    if call.only_plans:
        call.show_plan({f"write in {root}": list(map(str, new)), "keep": list(map(str, present))})
        return
    console.step(f"Setting up {root}")
    for target, text in new.items():
        with failing_as(BadInput, f"write {target}"):
            (root / target).parent.mkdir(parents=True, exist_ok=True)
            with (root / target).open("x", encoding="utf-8") as file:
                file.write(text)
        console.say(f"wrote {target}")
    additions = {str(found.relative_to(root)): lines_to_add(target, found) for target, found in present.items()}
    for name, lines in additions.items():
        console.say(f"kept {name}" + (". Add these two lines to it:\n    " + "\n    ".join(lines) if lines else ""))
    if variables := sorted({name for text in new.values() for name in re.findall(r"vars\.(\w+)", text)}):
        console.line(f"For CI, set these variables in the repository on GitHub: {', '.join(variables)}")
    if not call.flags["workflow"]:
        console.line("Next: put your code in suites/example.py, and run `nightbench bench`.")
    console.document({"written": list(map(str, new)), "kept": additions})


def schema(call: Call) -> None:
    from nightbench.specs.schemas import KINDS, schema_of

    if (kind := call.flags["kind"] or "") not in KINDS:
        raise BadInput(f"schema needs --kind. {suggest(kind, KINDS)}")
    print(json.dumps(schema_of(kind), indent=1))
