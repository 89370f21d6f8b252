"""How far pairs have judged the series that their history cannot judge."""

from dataclasses import dataclass


@dataclass(kw_only=True)
class Watched:
    """One series, on all the CPU models of its pool. Runs are given by their ids."""

    last: str  # the newest run whose build has been judged
    anchor: str  # an older one, against which small steps add up
    drift: float = 0.0  # how much worse than the anchor the last is thought to be, as a logarithm
    steps: int = 0  # since that was measured directly
    recheck_since: str | None = None  # a run after which the open incidents may have changed in size
    is_owed: bool = False  # a comparison was not reached, or could not tell
    failed_on: str | None = None  # the run for which a comparison could not be made


@dataclass(frozen=True)
class Watchlist:
    series: dict[str, Watched]  # by a digest of the series' key without its CPU
