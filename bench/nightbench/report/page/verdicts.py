"""A verdict as the page gets it. Its texts are the terminal's, so that the two never differ."""

from typing import Any

from nightbench.model.verdict import Doubt, Outcome, Verdict, percent
from nightbench.report import verdicts as text
from nightbench.report.page.details import plain

_TONES = {Outcome.MISSING: "warn", Outcome.IMPROVED: "good", Outcome.INCONCLUSIVE: "plain", Outcome.SAME: "plain"}


def tone_of(verdict: Verdict) -> str:
    if verdict.muted:
        return "plain"
    if verdict.doubt is Doubt.LOOKS_MUCH_WORSE:
        return "bad"
    if text.looks_of(verdict):
        return "warn" if verdict.doubt else "accent"
    return _TONES.get(verdict.verdict, "bad")


def figures_of(verdict: Verdict) -> dict[str, Any]:
    has_levels = verdict.base is not None and verdict.head is not None
    return {
        "word": text.news_word(verdict),
        "tone": tone_of(verdict),
        "levels": " → ".join(text.levels(verdict)) if has_levels else "",
        "size": percent(verdict.ratio) if verdict.ratio else "",
        "change": text.change_of(verdict) if verdict.ratio else "",
    }


def describe_verdict(verdict: Verdict) -> dict[str, Any]:
    return figures_of(verdict) | {
        **{key: getattr(verdict, key) for key in ("verdict", "metric", "unit", "better", "muted")},
        "label": text.verdict_word(verdict),
        "looks": text.looks_of(verdict),
        "reason": plain(verdict.reason),
        "cause": verdict.cause and verdict.cause.text,
    }
