"""Stands in for sbatch, squeue and scancel, by the rules of their manual pages. It runs nothing.

A job stays in the queue for two listings. Its partition is hidden if it is named so.
"""

import json
import os
import re
import sys
from pathlib import Path

command, *words = sys.argv[1:]
state = Path(os.environ["SLURM_STATE"])
flags = dict(word.removeprefix("--").partition("=")[::2] for word in words)
job = json.loads(state.read_text()) if state.exists() else {}


def is_selected(prefix):
    clusters = flags.get("clusters") or os.environ.get("SLURM_CLUSTERS", "local")
    partition = os.environ.get(f"{prefix}_PARTITION", job.get("partition"))
    return (
        job["cluster"] in clusters.split(",") and flags["name"] == job["job-name"] and partition == job.get("partition")
    )


if command == "sbatch":
    script = Path(words[0]).read_text()
    job = dict(re.findall(r"^#SBATCH --([\w-]+)=(.*)", script, re.MULTILINE))
    for variable, key in (("JOB_NAME", "job-name"), ("CLUSTERS", "clusters"), ("MEM_PER_CPU", "mem-per-cpu")):
        job |= {key: os.environ[f"SBATCH_{variable}"]} if f"SBATCH_{variable}" in os.environ else {}
    for rivals in ({"mem", "mem-per-cpu", "mem-per-gpu"}, {"cpus-per-task", "cpus-per-gpu"}):
        if len(rivals & job.keys()) > 1:
            sys.exit(f"sbatch: fatal: {', '.join(sorted(rivals))} are mutually exclusive")
    srun = re.search(r"^srun .*", script, re.MULTILINE)[0]
    job |= {"cluster": job.get("clusters", "local").split(",")[-1], "srun": srun, "listings": 0, "cancelled": False}
    print("Submitted batch job 7" + f" on cluster {job['cluster']}" * ("clusters" in job))
elif command == "squeue":
    print(f"CLUSTER: {job['cluster']}" if "clusters" in flags else "")
    if is_selected("SQUEUE") and (job.get("partition") != "hidden" or "all" in flags) and job["listings"] < 2:
        job["listings"] += 1
        print("7_0 PENDING" if "array" in job else "7 PENDING")
elif command == "scancel" and is_selected("SCANCEL"):
    job["cancelled"] = True
state.write_text(json.dumps(job))
