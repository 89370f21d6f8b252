"""`explain` on stored runs of real torch code: planted slowdowns, and identical sides."""

import itertools
import sys

from support import plants

_PLANTED, _RUNS = 1.2, 3


def measure(new_project):
    project = new_project()
    suite = plants.write_suite(project)

    def run(**variables):
        project.env |= {"PLANTED": ""} | variables
        return project.invoke("bench", "--python", sys.executable, *suite, "--json").expect(0).json["id"]

    def explain(base, head):
        return project.invoke("explain", f"--base={base}", f"--head={head}", "--json").expect(0).json["cases"]

    plain = [run() for _ in range(_RUNS)]
    cases = explain(plain[-1], run(PLANTED="1"))
    for case in cases:
        first = case["causes"][0]["text"] if case["causes"] else case["note"]
        yield (
            f"{case['case']}, {case['ratio']:.2f}x, {'right' if plants.is_true_cause(case) else 'WRONG'}: {first}",
            None,
        )
    right, slow = sum(map(plants.is_true_cause, cases)), sum(case["ratio"] >= _PLANTED for case in cases)
    text = f"the true cause is first for {right} of {len(cases)} plants, of which {slow} measured 20% slower or more"
    yield f"{text}; target 9 in 10", right >= 0.9 * len(cases)

    trials = [case for base, head in itertools.pairwise(plain) for case in explain(base, head)]
    for case in (case for case in trials if case["causes"]):
        yield f"{case['case']}, {case['ratio']:.2f}x, a false cause: {case['causes'][0]['text']}", None
    quiet, ratios = sum(not case["causes"] for case in trials), [case["ratio"] for case in trials]
    text = f"no cause in {quiet} of {len(trials)} identical trials (ratios {min(ratios):.2f} to {max(ratios):.2f})"
    yield f"{text}; target 19 in 20", quiet >= 0.95 * len(trials)
