"""The `init` task."""

import re

from nightbench.base.errors import BadInput, failing_as
from nightbench.ci.starter import existing, lines_to_add, starter_files, warn_unless_at_the_top
from nightbench.tasks.catalogue import TASKS
from nightbench.tasks.chain import Call
from nightbench.tasks.flags import Init


def init(options: Init, call: Call) -> object:
    root, console = call.runtime.settings.root, call.runtime.console
    wanted = starter_files(options.workflow, call.runtime)
    present = {target: found for target in wanted if (found := existing(target, root))}
    new = {target: text for target, text in wanted.items() if target not in present}
    warn_unless_at_the_top(call.runtime)
    if options.plan:
        return call.show_plan({f"write in {root}": list(map(str, new)), "keep": list(map(str, present))})
    console.step(f"Setting up {root}")
    for target, text in new.items():
        with failing_as(BadInput, f"write {target}"):
            (root / target).parent.mkdir(parents=True, exist_ok=True)
            with (root / target).open("xb") as file:
                file.write(text)
        console.say(f"wrote {target}")
    kept = {}
    for target, found in present.items():
        name, lines = str(found.relative_to(root)), lines_to_add(target, found, TASKS, console)
        kept[name], advice = lines, "two lines to it" if len(lines) == 2 else "lines at its end"
        console.say("\n    ".join([f"kept {name}. Add these {advice}:", *lines]) if lines else f"kept {name}")
    workflows = "".join(text.decode() for target, text in new.items() if target.suffix == ".yml")
    if variables := sorted(set(re.findall(r"vars\.(\w+)", workflows))):
        console.line(f"For CI, set these variables in the repository on GitHub: {', '.join(variables)}")
    if not options.workflow:
        console.line("Next: put your code in suites/example.py, and run `nightbench bench`.")
    return {"written": list(map(str, new)), "kept": kept}
