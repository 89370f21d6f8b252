"""The shipped `kernels` suite on real releases of Triton: that it runs, and what changes from each to the next."""

import itertools

_RELEASES = ("3.6.0", "3.7.1", "3.8.0", "3.9.0")


def measure(new_project):
    project, runs = new_project(), {}
    for release in _RELEASES:
        project.write("envspecs/t.toml", {"torch": "torch==2.13.0", "install": [f"triton=={release}"]})
        run = project.invoke("bench", "--env=t", "--suite=kernels", "--json").json
        kernels, runs[release] = [case for case in run["cases"] if case.get("part_of") is not None], run["id"]
        seconds = sum(case["seconds"] for case in run["cases"] if case not in kernels)
        yield f"Triton {release}: {len(kernels)} kernels in {seconds:.0f} s", run["status"] == "ok"
    for old, new in itertools.pairwise(_RELEASES):
        verdicts = project.invoke("compare", f"--base={runs[old]}", f"--head={runs[new]}", "--json").json["verdicts"]
        news = [verdict for verdict in verdicts if verdict["verdict"] != "same"]
        yield f"{old} to {new}: {len(news)} of {len(verdicts)} figures moved", None
        for each in sorted(news, key=lambda verdict: -abs((verdict["ratio"] or 99) - 1)):
            cause = each["cause"]["text"].partition(": ")[2] if each["cause"] else ""
            yield f"  {each['verdict']} {each['case']}: {each['metric']} {each['base']} -> {each['head']} {cause}", None
        if new == "3.8.0":
            step = [[v["base"], v["head"]] for v in news if "sm_90,kernel=matmul-tf32x3" in v["case"] and v["unit"]]
            yield "the tf32x3 product's shared memory goes from 4,096 to 6,144 bytes", step == [[4096, 6144]]
