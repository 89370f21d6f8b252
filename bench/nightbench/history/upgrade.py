"""The one way from a stored document to today's type, and back. Nothing above this module knows of older formats."""

import functools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import pydantic_core
from pydantic import TypeAdapter, ValidationError

from nightbench.base import files
from nightbench.base.errors import BadInput
from nightbench.model.bisection import Progress
from nightbench.model.dates import moment
from nightbench.model.incident import Acceptance, Acceptances, Delivery, Findings, Incident, Kind, Retest, State
from nightbench.model.run import Run
from nightbench.model.series import CaseHistory, Histories, RunRef, SeriesKey, Setting
from nightbench.model.verdict import Doubt, Verdict

T = TypeVar("T")
Document = dict[str, Any]

_FORMATS: dict[type, int] = dict.fromkeys((Acceptances, Incident, Findings, Delivery), 2)  # all others have format 1
_adapter: Callable[[type], TypeAdapter[Any]] = functools.cache(TypeAdapter)


def parse_json(text: bytes) -> Any:
    try:
        return pydantic_core.from_json(text, cache_strings="keys")  # twice as fast as json
    except ValueError:
        return json.loads(text)  # takes a BOM too, and the lone surrogates of a file name that is not UTF-8


def stored(value: object) -> Document:
    return {"format": _FORMATS.get(type(value), 1), **_adapter(type(value)).dump_python(value)}


def read(kind: type[T], path: Path, histories: Histories | None = None) -> T:
    return upgrade(kind, files.read_json_object(path, parse_json) or {}, str(path), histories)


def upgrade(kind: type[T], document: Document, name: str, histories: Histories | None = None) -> T:
    """`name` says where it lies, for the error. Notes of format 1 name their series in words, and need `histories`."""
    if isinstance(version := document.get("format", 1), int) and version > _FORMATS.get(kind, 1):
        raise BadInput(f"{name} has format {version}, from a newer nightbench. Upgrade to read it")
    try:
        if version == 1 and kind in _FROM_FORMAT_1:
            document = _FROM_FORMAT_1[kind](document, histories or Histories([], []))
        elif kind is Incident and "incident" in document:  # a delivery, whose incident has no record here
            document = {"id": document["incident"]}
        found: T = _adapter(kind).validate_python(document)
    except ValidationError as error:
        first = error.errors()[0]
        raise BadInput(f"{name} is damaged ({'.'.join(map(str, first['loc']))}: {first['msg']})") from error
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise BadInput(f"{name} is damaged") from error
    return found


# What format 1 said in words.
_DOUBTS = {
    "looks ": Doubt.LOOKS_WORSE,
    "it looks ": Doubt.FLAGGED,
    "not comparable": Doubt.NOT_COMPARABLE,
    "not confirmed": Doubt.CLEARED,
}
_KINDS = {kind.value: kind for kind in Kind} | {"skipped": Kind.MISSING, "gone": Kind.MISSING}
_SERIES = re.compile(r"(?s)(.*?) \| (.*) \| ([0-9a-f]{8})(?: @ (.*)| \(retired\))?")


def _run(run: Document, histories: Histories) -> Document:
    run = run | {"group": run.get("group") or run["id"], "request": run.get("request") or {}}
    return run | {"verdicts": [_verdict(v, histories) for v in run["verdicts"]]} if run.get("verdicts") else run


def _verdict(verdict: Document, _: Histories) -> Document:
    reason = verdict["reason"]
    doubt = next((doubt for start, doubt in _DOUBTS.items() if reason.startswith(start)), None)
    error = reason.partition(": ")[2] if verdict["verdict"] == "failed" else None
    return verdict | {"doubt": verdict.get("doubt") or doubt, "error": verdict.get("error") or error}


def _progress(state: Document, histories: Histories) -> Document:
    progress = state["progress"]
    return state | {"progress": progress | {"target": progress["target"] and _verdict(progress["target"], histories)}}


def _series_named(name: str, time: float, histories: Histories) -> tuple[SeriesKey, str | None, CaseHistory]:
    """The key, the branch and the history. A name depended on other runs, so the run at that `time` decides first."""
    where, rest, fingerprint, branch = _SERIES.findall(name)[0]

    def fit(history: CaseHistory) -> tuple[bool, ...]:
        setting = history.key.setting
        is_env = f"{', '.join(filter(None, (setting.env, setting.variant)))}, " in f"{where}, "
        is_hardware = (setting.hardware or "") in where
        has_run = history.has_run_at(time)
        return is_env and (is_hardware or has_run), has_run, is_hardware, where == history.where, setting.repo in where

    history = max(histories.by_fingerprint.get(fingerprint, ()), key=fit, default=None)
    if not history or not fit(history)[0]:
        title = rest.partition(" | ")[0]
        history = CaseHistory(SeriesKey(Setting(env=where), title, title, fingerprint))
    metric = rest.removeprefix(history.key.title).removeprefix(" | ")
    return history.key.for_metric(metric or None), branch or None, history


def _run_named(name: str, time: float, histories: Histories) -> RunRef:
    return histories.by_id.get(name) or RunRef(id=name, time=time, folder=name)


def _acceptances(note: Document, histories: Histories) -> Iterator[Acceptance]:
    for name, entry in note["series"].items():
        time = moment(entry["run"]).timestamp()
        key, branch, history = _series_named(name, time, histories)
        kinds = [Kind.NOT_BUILT, Kind.FAILED, Kind.MISSING] if entry["kind"] == "news" else [Kind.WORSE]
        level = next((point.values.get(key.metric or "") for point in history.left_out if point.run.time == time), None)
        unit = history.metrics[key.metric].unit if key.metric in history.metrics else ""
        for kind in [_KINDS[entry["what"]]] if entry.get("what") in _KINDS else kinds:
            yield Acceptance(series=key, branch=branch, kind=kind, since=time, until=time, level=level, unit=unit)


def _incident(told: Document, histories: Histories) -> Document:
    """Incidents were not stored, but a delivery listed what was wrong."""
    changes = []
    for name, metric, branch, word, first, time, _, unit, base, head, min_change in told["wrongs"]:
        key, _, history = _series_named(name, time, histories)
        kind, run = _KINDS.get(word, Kind.WORSE), _run_named(first, time, histories)
        about = (history.series(metric), key.suite, key.case, metric, kind.outcome, word)
        verdict = Verdict(*about, head / base if base and head else None, unit=unit, base=base, head=head, since=first)
        good = next((point.run for point in reversed(history.points) if point.run.time < time), None)
        runs = {"last_good": good, "first_bad": run, "newest": run}
        series = key.for_metric(metric)
        changes.append(dict(runs, series=series, branch=branch, kind=kind, verdict=verdict, min_change=min_change))
    return {"id": told["incident"], "changes": changes if told["is_open"] else []}


def _delivery(told: Document, _: Histories) -> Document:
    states = {files.short_digest([word, None]): state for word, state in _STATUSES.items()}
    return told | {"state": states.get(told["news"], State.EXPLAINED) if told["is_open"] else State.MENDED}


_STATUSES = {"unconfirmed": State.OPEN, "confirmed": State.CONFIRMED}


def _findings(note: Document, histories: Histories) -> Document:
    retests = {}
    for name, document in note["measured"].items():
        verdict = upgrade(Verdict, document, name)
        bad = _run_named(note.get("heads", {}).get(name, verdict.since), 0.0, histories)
        state = State.CONFIRMED if verdict.reason.startswith("confirmed") else State.OPEN
        state = State.DISMISSED if verdict.doubt is Doubt.CLEARED else state
        retests[name] = Retest(_series_named(name, bad.time, histories)[0], state, verdict, bad)
    traced = retests[note["traced"]].series if note.get("traced") in retests else None
    progress = note.get("progress") and _progress(note["progress"], histories)
    return note | {"retests": list(retests.values()), "traced": traced, "progress": progress}


_FROM_FORMAT_1: dict[type, Callable[[Document, Histories], Document]] = {
    Run: _run,
    Verdict: _verdict,
    Progress: _progress,
    Acceptances: lambda note, histories: {"accepted": list(_acceptances(note, histories))},
    Incident: _incident,
    Delivery: _delivery,
    Findings: _findings,
}
