"""The time to a verdict on a real torch function, in multiples of `python -c "import torch"`.

TRIALS (default 20) is the number of comparisons in each row, and THREADS (default 1) torch's number of threads.
"""

from perf._comparing import chosen, commits, compare, interpreters, median_imports, summary, trials, with_files

# The layers of the base and the head, the share that must be found, and the imports that it may take.
ROWS = {"twice the work": (20, 40, 1, 3), "5% more work": (20, 21, 0.95, 8), "2% more work": (50, 51, 0.85, 25)}


def measure(new_project):
    for sides in (commits, interpreters):
        for row, (base, head, share, imports) in chosen({f"two {sides.__name__}, {key}": ROWS[key] for key in ROWS}):
            flags = sides(project := with_files(new_project(), {}), base, head)
            found = [compare(project, *flags, "--suite=layer", "--budget=75s") for _ in range(trials(20))]
            # The smallest change must be found within the time. Of the others, the median must be within it.
            hits = [t for t in found if t.words == ["regressed"] and (t.imports <= imports or head / base > 1.02)]
            is_met = len(hits) >= share * len(found) and median_imports(found) <= imports
            yield (
                f"{row}: {summary(found)}; {len(hits)} count; target {share:.0%} in {imports}",
                is_met,
            )
