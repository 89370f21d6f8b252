"""Fourteen nights on a pool of runners: a commit that costs 10%, its mend, and then five commits of 1.5%."""

import statistics

from perf._pool import Pool

# By night, the work of each of its commits. The eighth and the last night have none.
NIGHTS = [[200], [200], [200, 220, 220], [220], [220], [200], [200], [], [203], [206], [209], [212], [215], []]
SLOW, MEND, DRIFT = 3, 6, range(9, 14)


def measure(new_project):
    pool, commits, told = Pool(new_project(), seed=1), {}, []
    for number, works in enumerate(NIGHTS, 1):
        commits[number] = list(map(pool.commit, works))
        text, writes = pool.night()
        told += [number] if writes else []
        yield text, None
    issues, comments = pool.github.ours(), pool.github.comments
    for issue in issues:
        said = "\n".join(comment["body"] for comment in comments if comment["issue"] == issue["number"])
        yield f"{issue['state']}: {issue['title']}\n{issue['body']}\nIts comments:\n{said}", None
    naming = [issue for issue in issues if f"the commit {commits[SLOW][1][:10]}" in issue["title"]]
    yield "one issue names the commit of 10%, on its night", len(naming) == 1 and SLOW in told
    mends = [c for c in comments for issue in naming if c["issue"] == issue["number"] and commits[MEND][0] in c["body"]]
    yield "its mend closes it, with a comment that names the commit", bool(mends) and naming[0]["state"] == "closed"
    drifts = [issue for issue in issues if issue not in naming and issue["state"] == "open"]
    yield f"the five commits of 1.5% are one open issue; there are {len(drifts)}", len(drifts) == 1 == len(issues) - 1
    yield f"the other nights send nothing; messages on {told}", set(told) <= {SLOW, MEND, *DRIFT}
    yield (
        f"triage took a median of {statistics.median(pool.seconds):.0f} s, and at most {max(pool.seconds):.0f} s",
        None,
    )
    yield "no mention or markup acted", not pool.github.fired + pool.github.broken_rules
