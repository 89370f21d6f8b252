"""A made-up history in which everything has happened that the report must tell of."""

import random

from support.histories import FIRST_NIGHT, case, days_ago, store_run

HOSTILE = "</script><img src=x onerror=\"document.title='run'\">|*a* @b"
NIGHTS, DRIFT, FASTER, SLOWER, THROTTLED, FAILED_ONCE = 80, 30, 38, 70, 20, 25
LOG = "".join(f"step {number}: \x1b[32mall is well\x1b[0m\n" for number in range(400)) + f"Traceback {HOSTILE}\n"
_LAST_NIGHT = int(days_ago(1))


def when(night):
    return _LAST_NIGHT - (NIGHTS - 1) + night


def date_of(night):
    return FIRST_NIGHT.fromordinal(FIRST_NIGHT.toordinal() + when(night)).date().isoformat()


def _nightly(night, noisy):
    once = {THROTTLED: {"flags": {"throttled": "it ran at 900 MHz"}}}.get(night, {})
    once |= {FAILED_ONCE: {"status": "oom", "error": "CUDA ran out of memory"}}.get(night, {})
    return [
        case("drifts", noisy(10 * 1.004 ** max(0, night - DRIFT))),
        case("faster", noisy(8.8 if night >= FASTER else 10), **once),
        *(case(f"slow{n}", noisy((11.8 - n / 10) if night >= SLOWER else 10)) for n in range(6)),
        case(HOSTILE, noisy(1), status="failed" if night >= NIGHTS - 2 else "ok", log="log.txt"),
        case("disturbed", noisy(3), flags={"shared": "another process used the card"} if night == NIGHTS - 1 else {}),
        *(case("twin", noisy(size), params={"size": size}) for size in (16, 64)),
        *(
            case(f"impl={impl},n={n}", noisy(n**power / 100), suite="matmul", params={"impl": impl, "n": n})
            for impl, power in (("eager", 1.1), ("fused", 1))
            for n in (64, 256, 1024)
        ),
    ]


def store_eventful(results, nights=range(NIGHTS)):
    for night in nights:
        chance = random.Random(night)

        def noisy(value, chance=chance):
            level = value * chance.gauss(1, 0.002)
            return [level * chance.gauss(1, 0.001) for _ in range(5)]

        def store(env, cases, night=night, hours=0, **keys):
            packages = {"torch": f"2.{night}" if env == "nightly" else "2.0", "triton": f"3.{8 + (night >= SLOWER)}"}
            keys.setdefault("environment", {"name": env, "packages": packages})
            return store_run(results, when(night) + hours / 24, cases, id=f"{env}-{night}-{hours}", **keys)

        name = store("nightly", _nightly(night, noisy))
        (results / name / "log.txt").write_text(LOG)
        if night < NIGHTS - 1:
            store("silent", [case("faster", noisy(14))])
            store("pinned", [case("faster", noisy(12))])
        elif night == NIGHTS - 1:
            error, unbuilt = (
                "the environment did not build: no wheel",
                {"name": "pinned", "python": None, "packages": {}},
            )
            store(
                "pinned",
                [case("faster", 0, status="failed", error=error)],
                status="failed",
                error=error,
                environment=unbuilt,
            )
            store(
                "nightly", [case("disturbed", noisy(4.2))], hours=3, branch="feature", request={"only": ["disturbed"]}
            )


def store_comparison(results, night=0):
    """With four pairs, in which the head takes a fifth longer."""
    verdict = {"series": "a", "suite": "s", "case": "a", "metric": "time", "verdict": "regressed", "unit": "ms"}
    verdict |= {"reason": "worse in 4 pairs", "ratio": 1.2, "interval": [1.15, 1.25], "base": 10, "head": 12}
    for side, value, keys in (("base", 10, {}), ("head", 12, {"verdicts": [verdict | {"better": "lower"}]})):
        cases = [case("a", value + pair / 10, pair=pair) for pair in range(4)]
        about = {"id": f"{side}-{night}", "group": f"base-{night}", "variant": side, "purpose": "compare"}
        store_run(results, night, cases, gpu="A100", machine={"driver": f"5{value}"}, **about, **keys)
