"""Tells people: on GitHub, or through whatever Apprise can reach."""

from nightbench.notify.message import Target
from nightbench.specs.requirements import expand_variables


def open_target(word: str) -> Target:
    """Refuses a target that could never be reached as it is written."""
    if word.lower() == "github":
        from nightbench.notify.github import GitHub

        return GitHub()
    from nightbench.notify.apprise_target import AppriseTarget

    return AppriseTarget(expand_variables(word))
