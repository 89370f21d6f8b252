"""Causes among the settings of the process."""

from collections.abc import Iterator

from nightbench.judge.causes.parts import Lead, Ledger, differing

# Inductor writes the number of threads into its code.
_OF_THREADS = ("threads", "usable_cores")
_MOST_NAMED = 3


def process_settings(ledger: Ledger) -> Iterator[Lead]:
    """One cause for all that differ, since a variable shows again in the setting that it sets."""
    changed = differing(ledger.base.get("settings", {}), ledger.head.get("settings", {}))
    is_only_variables = not changed
    old, new = ledger.base.get("variables"), ledger.head.get("variables")
    if old is not None and new is not None:
        unset = dict.fromkeys([*old, *new], "unset")
        changed |= differing(unset | old, unset | new)
    if not changed:
        return
    name = next(iter(changed))
    said = [f"{key} is {now} instead of {then}" for key, (then, now) in changed.items()]
    text = "the number of " * (name == "threads") + ", and ".join(said[:_MOST_NAMED])
    if is_only_variables and ledger.base.get("libraries") != ledger.head.get("libraries"):
        yield Lead("setting", name, text, 0.0, is_fact=True)  # the other torch is as likely to blame
        return
    ledger.claim(
        lambda part: (
            (part.kind == "generated" and name in _OF_THREADS)
            or ledger.is_same_code(part)
            or (part.kind == "operator" and part.change in (None, "kernels"))
        )
    )
    if name == "mkldnn.enabled" or name.startswith("cudnn."):
        ledger.claim(lambda part: part.change)
    yield Lead("setting", name, text, None, is_fact=True)


def compiler_config(ledger: Ledger) -> Iterator[Lead]:
    """Only trying each shows which of them matters, and that is `bisect`'s work."""
    changed = differing(ledger.base.get("config", {}), ledger.head.get("config", {}))
    if not changed or not any(ledger.compiler("graphs")):
        return
    name, (then, now) = next(iter(changed.items()))
    text = f"{name} is {now!r} instead of {then!r}"
    if len(changed) > 1:
        text = f"{len(changed)} values of inductor's and dynamo's config differ; for one, {text}"
    yield Lead("setting", name, text, 0.0, is_fact=True)
