"""The manual's commands are run, and its examples read, in a project that has all that they name."""

import json
import re
import shlex
import tomllib

import pytest

from nightbench.specs.documents import validate
from nightbench.specs.envspec import SpecFile
from nightbench.specs.settings import Layer
from nightbench.workloads import WORKLOADS
from support import reference
from support.channels import stock
from support.project import REPOSITORY, commit_all
from support.wheels import add_wheel, day

PAGES = [REPOSITORY / "README.md", REPOSITORY / "CHANGELOG.md", *sorted(REPOSITORY.glob("docs/*.md"))]
# These would take minutes, or a Slurm. Other tests run them whole.
ONLY_PLANNED = ("bench", "compare", "bisect", "submit", "selftest")
# These change the project or its history, and the other commands need both as they were.
RUN_LAST = ("init", "ingest", "exclude")


def prose(page):
    return re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text())


def anchors(page):
    return [heading.lower().replace(" ", "-") for heading in re.findall(r"(?m)^#+ (.*)", page.read_text())]


def blocks(language):
    return [text for page in PAGES for text in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]


@pytest.mark.slow
@pytest.mark.xdist_group("s3")
def test_every_command(project, gpus, hub, index, bucket, model):
    channel = stock(index, 0, 1, 2, 3, channel="cu132")
    for name in ("cpu", "cu130", "cu134"):
        stock(index, 0, 1, 2, 3, channel=name)
    add_wheel(channel, "triton", "3.7.0")
    add_wheel(index.folder / "simple", "torch", "2.13.0+cpu")
    for name in ("HuggingFaceTB/SmolLM2-135M-Instruct", "meta-llama/Llama-2-7b-chat-hf"):
        (hub.folder / name).parent.mkdir()
        (hub.folder / name).symlink_to(model)
    config = json.loads((model / "config.json").read_text()) | {"max_position_embeddings": 4096}
    (model / "config.json").write_text(json.dumps(config))
    project.write("results.json", '{"score": 1}')
    commit_all(project.root)
    run = project.invoke("bench", *project.script_suite("quick", ""), "--upload=artifacts", "--json").expect(0).json
    stand_ins = {"RUN": run["id"], "s3://BUCKET": bucket.url, "./my-model": "tiny", "/data/": "", "/mnt/": ""}
    stand_ins["2026-12-01"] = str(day(3))
    stand_ins["--suite torchbench"] = "--set checkout.repo=. --set checkout.ref=HEAD --suite torchbench"
    lines = [line for page in PAGES for line in re.findall(r"(?m)^    ((?:nightbench|nox) .*)", page.read_text())]
    assert len(lines) > 30
    failures = []
    for line in sorted(lines, key=lambda line: line.split()[1] in RUN_LAST):
        for text, replacement in stand_ins.items():
            line = line.replace(text, replacement)
        tool, *words = shlex.split(line, comments=True)
        if tool == "nox" and not words[1].startswith("bench"):
            continue
        if "--plan" not in words and (tool == "nox" or words[0] in ONLY_PLANNED):
            words += ["--", "--plan"] if tool == "nox" and "--" not in words else ["--plan"]
        result = project.nox(*words) if tool == "nox" else project.nightbench(*words)
        if result.code:
            failures.append(f"{line}\n{result.output}")
    assert not failures, "\n".join(failures)


def test_every_toml_example_is_valid():
    examples = list(map(tomllib.loads, blocks("toml")))
    assert len(examples) > 8
    for content in examples:
        if "tool" in content:
            validate(Layer, content["tool"]["nightbench"], "settings")
        elif "workload" in content:
            validate(WORKLOADS[content["workload"]].suite_file, content, "suite")
        else:
            validate(SpecFile, {"torch": "torch"} | content, "env spec")


def test_the_reference_is_that_of_the_code():
    assert reference.PAGE.read_text() == reference.reference(), "run `nox -s reference`"


def test_the_manual_has_at_most_20_pages_beside_the_reference():
    pages = sorted(page.name for page in REPOSITORY.glob("docs/**/*.md") if page != reference.PAGE)
    assert len(pages) <= 20, pages


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / (name or page.name)
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert not broken, "\n".join(broken)
