"""The links and lines that a message gives for a commit."""

import json
import re

import pytest

from nightbench.investigate import commits
from support.github import TOKEN
from support.project import commit_all, git

pytestmark = [pytest.mark.in_process, pytest.mark.slow, pytest.mark.usefixtures("few_pairs")]


@pytest.mark.parametrize(
    ("remote", "home"),
    [
        ("git@git.example.com:group/acme/lib.git", "https://git.example.com/group/acme/lib"),
        ("https://user:s3cr3t-s3cr3t@git.example.com/acme/lib/", "https://git.example.com/acme/lib"),
        ("/srv/acme/lib.git", None),
    ],
)
def test_a_message_links_the_commit_and_its_line_on_the_remotes_server(project, github, remote, home):
    project.write("suites/s.toml", {"workload": "command", "run": ["sh", "cost.sh", "{out}"], "results": "*.json"})
    project.write("pyproject.toml", {"tool": {"nightbench": {"mute": ["s/wall time"]}}})

    def night(cost):
        project.write(
            "suites/cost.sh", f'# @octocat\nCOST={cost} # @octocat\necho "{{\\"time_ms\\": $COST}}" > "$1/o.json"\n'
        )
        sha = commit_all(project.root)
        git(project.root, "config", "remote.origin.url", remote)
        project.bench("--suite=s").expect(0)
        return sha

    _, slow = night(10), night(20)
    project.invoke("triage", "--notify=github", "--budget=5m").expect(9)
    [issue] = github.ours()
    assert f"`{slow[:10]}` change, by test" in issue["body"]
    assert "suites/cost.sh:2 `COST=20 # @octocat`" in issue["body"]
    links = [f"{home}/commit/{slow}", f"{home}/blob/{slow}/suites/cost.sh#L2"] if home else []
    assert re.findall(r"https://\S+", issue["body"]) == links


@pytest.mark.parametrize(
    ("server", "is_sent"), [("https://api.github.com", True), ("https://ghe.example.com/api", False)]
)
def test_pytorchs_commits_are_asked_for_with_the_jobs_token_unless_it_is_another_servers(monkeypatch, server, is_sent):
    import httpx2

    asked = []

    def answer(method, url, headers, **_):
        asked.append((url.partition("/repos")[0], headers.get("Authorization")))
        content = json.dumps({"message": f"nightly release ({url[-40:].replace('a', 'c')})"})
        return httpx2.Response(200, content=content, request=httpx2.Request(method, url))

    monkeypatch.setattr(httpx2, "request", answer)
    monkeypatch.delenv("NIGHTBENCH_GITHUB_API", raising=False)
    monkeypatch.setenv("GITHUB_API_URL", server)
    monkeypatch.setenv("GITHUB_TOKEN", TOKEN)
    assert commits.commit_range("a" * 40, "b" * 40).url.endswith(f"{'c' * 40}...{'b' * 40}")
    assert set(asked) == {("https://api.github.com", f"Bearer {TOKEN}" if is_sent else None)}
