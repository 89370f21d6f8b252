"""The `check` and `report` tasks."""

from pathlib import Path

from nightbench import files
from nightbench.cli.lifecycle import Call
from nightbench.comparison.checking import Checked, Checker
from nightbench.errors import BadInput, RunFailure, failing_as, suggest
from nightbench.masking import mask
from nightbench.publish.history import sync_history
from nightbench.publish.items import Item
from nightbench.report.verdicts import show_verdicts, verdicts_markdown
from nightbench.results.accepted import FOLDER, load_accepted, save_accepted
from nightbench.results.series import load_histories
from nightbench.results.store import run_folders
from nightbench.steps.verdict import raise_for_verdicts

_LEFT_OUT = "those of `compare` and `bisect` stay out, as do running and damaged ones"


def _checked(call: Call) -> tuple[Checker, list[Checked]]:
    flags, settings = call.flags, call.runtime.settings
    if not (last := flags["last"] or "1").isdecimal() or not int(last):
        raise BadInput(f"--last takes a number of runs, not {last!r}")
    if flags["csv"]:
        from nightbench.results.history_csv import read_history_csv

        histories, accepted = read_history_csv(Path(flags["csv"]).expanduser()), None
    else:
        sync_history(settings)
        histories, accepted = (
            load_histories(settings.results, call.runtime.console.warn),
            load_accepted(settings.results),
        )
    if not histories:
        where = settings.remote_results or settings.results
        if run_folders(settings.results):
            raise BadInput(f"no run in {where} makes a history: {_LEFT_OUT}. Run `bench` first")
        raise BadInput(f"there are no runs in {where}. Give --results or --csv")
    checker = Checker(histories, int(last), settings.min_change, flags["where"], settings.default_branch, accepted)
    checks = checker.check()
    if not checks and flags["where"]:
        raise BadInput(f"no series matches --where {' '.join(flags['where'])}")
    return checker, checks


def check(call: Call) -> None:
    flags, runtime = call.flags, call.runtime
    if flags["csv"] and (flags["confirm"] or flags["accept"]):
        raise BadInput("--confirm and --accept need stored runs, and a CSV has none")
    _, checks = _checked(call)
    if not checks:
        raise RunFailure("there is nothing to judge: no case has a metric whose better direction is known")
    if call.only_plans and (flags["confirm"] or flags["accept"]):
        doing = " and ".join(name for name in ("confirm", "accept") if flags[name])
        call.show_plan({doing: [c.verdict.series for c in checks if c.acceptance] or ["nothing"]})
        return
    if flags["confirm"]:
        from nightbench.comparison.confirming import confirm
        from nightbench.guard.leftovers import finish_earlier_cleanups

        finish_earlier_cleanups(runtime.guard, runtime.settings.state_dir, runtime.console)
        checks = confirm(checks, runtime)
    verdicts = [checked.verdict for checked in checks]
    show_verdicts(verdicts, runtime.console, with_series=True)
    runtime.console.document({"verdicts": [verdict.as_json() for verdict in verdicts]})
    if flags["accept"]:
        _accept(checks, call)
    else:
        raise_for_verdicts(verdicts, runtime.settings.fail_on)


def _accept(checks: list[Checked], call: Call) -> None:
    runtime = call.runtime
    if entries := {checked.verdict.series: checked.acceptance for checked in checks if checked.acceptance}:
        path = save_accepted(entries, runtime.settings.results)
        if runtime.settings.remote_results:
            from nightbench.publish.stores import open_store

            open_store(runtime.settings.remote_results).send(
                [Item(f"{FOLDER}/{path.name}", path)], path.name, runtime.guard
            )
    runtime.console.line(f"Accepted: {len(entries)}")


def report(call: Call) -> None:
    flags, runtime = call.flags, call.runtime
    kind = flags["format"] or ("markdown" if (flags["out"] or "").lower().endswith((".md", ".markdown")) else "html")
    if (kind := "markdown" if kind == "md" else kind) not in ("html", "markdown"):
        raise BadInput(f"unknown format '{kind}'. {suggest(kind, ('html', 'markdown'))}")
    checker, checks = _checked(call)
    out = Path(flags["out"] or "report.html").expanduser().absolute() if flags["out"] or kind == "html" else None
    if call.only_plans:
        call.show_plan({"report": [f"write {len(checks)} verdicts as {kind} to {out or 'the terminal'}"]})
        return
    if kind == "html":
        from nightbench.report.page import render_page

        text = render_page(checker, checks, runtime.settings)
    else:
        text = mask(verdicts_markdown([checked.verdict for checked in checks], with_series=True))
    if out:
        with failing_as(BadInput, "write the report"):
            out.parent.mkdir(parents=True, exist_ok=True)
            # $GITHUB_STEP_SUMMARY and /dev/stdout must not be replaced by a rename.
            out.write_text(text, "utf-8") if out.exists() and not out.is_file() else files.write_atomically(out, text)
    runtime.console.line(f"The report is in {out}" if out else text)
    if out and not flags["csv"] and (stored := len(run_folders(runtime.settings.results))) > len(checker.runs):
        runtime.console.line(f"It shows {len(checker.runs)} of {stored} runs: {_LEFT_OUT}.")
    runtime.console.document({"path": out and str(out), "format": kind, **({} if out else {"text": text})})
