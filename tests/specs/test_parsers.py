"""Seeded property tests of the pure parts."""

import base64
import codecs
import html
import itertools
import json
import shlex
import statistics
from pathlib import Path
from unittest import mock
from urllib.parse import quote

import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st

from nightbench.base import masking
from nightbench.base.errors import BadInput
from nightbench.envs.index import parse_wheels
from nightbench.machine.tuning import nearest_step
from nightbench.model.run import Metric
from nightbench.specs.envspec import load_envspec
from nightbench.specs.requirements import parse_arguments
from nightbench.specs.settings import load_settings
from nightbench.workloads.suite import parse_assignment

SECRETS = ["hf_abcabcabd", "abcabd-longer-secret", "p@ss/wörd"]


@pytest.fixture(scope="module", autouse=True)
def _declared_secrets():
    for secret in SECRETS:
        masking.declare_secret(secret)


@given(st.lists(st.sampled_from([*SECRETS, "hf_abc", "abc", " ", "é\n"])), st.lists(st.integers(0, 200)))
def test_masking_does_not_depend_on_where_writes_are_split(pieces, cuts):
    data = "".join(pieces).encode()
    bounds = [0, *sorted(cuts), len(data) + 200]
    whole, split = masking.StreamMasker(), masking.StreamMasker()
    masked = b"".join(split.feed(data[start:end]) for start, end in itertools.pairwise(bounds)) + split.finish()
    assert masked == whole.feed(data) + whole.finish()
    assert not any(secret.encode() in masked for secret in SECRETS)


@given(st.text("ab01 \n\t'\"\\é€/&$", max_size=4), st.text("xy'\"\n", max_size=3))
def test_a_secret_is_masked_however_a_program_escapes_it(middle, around):
    secret = f"Qr7{middle}Zk9w"
    line, raw = f"{around}{secret}{around}", f"{around}{secret}".encode()
    printed = [repr(line), ascii(line), repr(raw), json.dumps(line), json.dumps(line, ensure_ascii=False)]
    printed += [json.dumps(json.dumps(line)), json.dumps(repr(line)), shlex.quote(line), quote(line), html.escape(line)]
    with mock.patch.object(masking, "_declared", {secret}):
        assert [text for text in map(masking.mask, printed) if "Qr7" in text or "Zk9w" in text] == []
        if len(secret) >= 9:
            assert masking.MASK in masking.mask(base64.b64encode(raw).decode())


@given(st.binary().filter(lambda data: b"://" not in data))
def test_output_without_secrets_passes_unchanged(data):
    masker = masking.StreamMasker()
    assert masker.feed(data) + masker.finish() == data


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        ("HF_TOKEN", "hf_x", True),
        ("AWS_ACCESS_KEY_ID", "AKIA", True),
        ("PIP_INDEX_URL", "https://me:pw@example.invalid/simple", True),
        ("PIP_INDEX_URL", "https://example.invalid/simple", False),
        ("TOKENIZERS_PARALLELISM", "false", False),
        ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1", False),
        ("HF_TOKEN_PATH", "/run/token", False),
        ("PATH", "/bin", False),
        *(
            (name, "hunter2", True)
            for name in ("PGPASSWORD", "MYSQL_PWD", "DB_PASS", "DEPLOY_KEY", "apiKey", "api-key")
        ),
        *((name, "https://example.invalid/T0/B0/x", True) for name in ("SLACK_WEBHOOK_URL", "SLACK_URL", "TEAMS_HOOK")),
        ("ALERTS", "https://hooks.slack.com/services/T0/B0/x", True),
        ("AZURE_STORAGE_CONNECTION_STRING", "anything", True),
        ("STORAGE", "AccountName=a;AccountKey=abcd1234==;EndpointSuffix=x", True),
        ("IDENTITY", "-----BEGIN OPENSSH PRIVATE KEY-----\nabc", True),
        ("DB_PASSWORD", "12345678", True),
        ("HF", "hf_" + "aB" * 17, True),
        ("RCLONE_CONFIG_PASS", "Zq11-horse", True),
        ("OTEL_HEADERS", "Authorization=Bearer abcdefgh", True),
        ("url", "https://example.invalid/data?access_token=abcdefgh", True),
        ("GITHUB_TOKEN_RO", "ghp_a1B2c3D4e5F6g7H8", True),
        ("WANDB_KEY", "0f3a9c1d07e5b8a2", True),
        ("TOKEN_BUDGET", "1000000", False),
        ("MAX_TOKEN_LEN", "10000000", False),
        ("MAX_TOKEN", "1e7", False),
        ("TOKEN_MODE", "streaming", False),
        ("EOS_TOKEN", "<|endoftext|>", False),
        ("CACHE_KEY", "model_v2_layer3", False),
        ("token", "cls", False),
        ("compiler_pass", "fusion", False),
        ("SLACK_CHANNEL", "perf", False),
        *((name, "/home/me/work", False) for name in ("PWD", "OLDPWD", "SSH_AUTH_SOCK")),
    ],
)
def test_which_variables_are_secret(name, value, secret):
    assert masking.is_secret(name, value) == secret


@given(st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text())
def test_set_takes_any_toml_value(value):
    assert parse_assignment(tomli_w.dumps({"key": value})) == ("key", value)


@pytest.mark.parametrize("text", ["meta-llama/Llama-2-7b", "2026-12-01", "nan", "a=b", "", "1\nother = 2"])
def test_set_keeps_anything_else_as_a_string(text):
    assert parse_assignment(f"key={text}") == ("key", text)


@given(st.lists(st.sampled_from(["torch", "a>=1", "--pre", "-i", "https://x.invalid", "-r", "'", "-e", "--x", "=="])))
def test_any_install_line_is_parsed_or_refused(words):
    try:
        parsed = parse_arguments(" ".join(words), Path("/nonexistent"), "spec")
    except BadInput as error:
        assert str(error).startswith("spec")
    else:
        assert parsed.lines


def test_a_workflows_torch_spec_and_nested_requirements_files(tmp_path):
    parsed = parse_arguments("--pre torch torchvision --index-url https://x.invalid/cu126", tmp_path, "spec")
    assert (list(parsed.named()), parsed.index_url) == (["torch", "torchvision"], "https://x.invalid/cu126")
    (tmp_path / "setup.py").touch()
    (tmp_path / "dev reqs.txt").write_text("a>=1  # why\r\n-r more.txt\r\n-e .[dev]\r\n")
    (tmp_path / "more.txt").write_text("b==2 \\\n  --hash=sha256:00\n-r 'dev reqs.txt'\n")
    parsed = parse_arguments(shlex.join(["-r", "dev reqs.txt"]), tmp_path, "spec")
    assert list(parsed.named()) == ["a", "b"]
    assert [(project.folder, project.extras, project.editable) for project in parsed.projects] == [
        (tmp_path, "[dev]", True)
    ]


@pytest.mark.parametrize(("mark", "encoding"), [(b"", "utf-8"), (codecs.BOM_UTF8, "utf-8"), (b"", "utf-16")])
def test_a_spec_reads_the_same_however_it_was_saved(tmp_path, mark, encoding):
    (tmp_path / "x.toml").write_bytes(mark + 'python = 3.10\r\ntorch = "torch"  # café\r\n'.encode(encoding))
    assert load_envspec(str(tmp_path / "x.toml"), tmp_path).file.python == "3.10"


@given(st.text(alphabet='<a href="/>torch-2.dev%B+py3-none-any.whl#[', max_size=80))
def test_junk_on_an_index_page_hides_no_wheel(junk):
    page = f'<a href="torch-2.1.dev20261201%2Bcpu-py3-none-any.whl#sha256=0">x</a><a href="{junk}">'
    first = parse_wheels(page, "https://x.invalid/torch/")[0]
    assert (str(first.version), str(first.day)) == ("2.1.dev20261201+cpu", "2026-12-01")


@given(st.lists(st.floats(1e-3, 1e6), min_size=2), st.floats(1e-3, 1e3))
def test_spread_ignores_scale_and_stays_within_the_range(samples, scale):
    assert spread([sample * scale for sample in samples]) == pytest.approx(spread(samples), rel=1e-6, abs=1e-9)
    assert 0 <= spread(samples) <= (max(samples) - min(samples)) / 2 / statistics.median(samples) + 1e-9


def spread(samples):
    return Metric(unit="", better=None, samples=samples).spread


def test_spread_of_known_samples():
    assert (spread([8, 9, 10, 11, 50]), spread([10])) == (0.1, None)


@given(st.integers(1, 3000))
def test_a_clock_snaps_to_the_nearest_step(wanted):
    steps = list(range(210, 1411, 15))
    assert abs(nearest_step(wanted, steps) - min(max(wanted, 210), 1410)) <= 7


def test_a_flag_beats_a_variable_which_beats_pyproject(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = {"tune": "off", "results": "a", "installer": "pip", "clock": 900, "gpu": {"*a100*": {"clock": 1275}}}
    (tmp_path / "pyproject.toml").write_text(tomli_w.dumps({"tool": {"nightbench": table}}))
    monkeypatch.setenv("NIGHTBENCH_TUNE", "require")
    monkeypatch.setenv("NIGHTBENCH_RESULTS", "b")
    settings = load_settings({"results": "c", "power_limit": "250"})
    assert (settings.results.name, settings.tune, settings.installer) == ("c", "require", "pip")
    assert [settings.clocks_for(name).clock for name in ("NVIDIA A100", "NVIDIA H100")] == [1275, 900]
    assert settings.clocks_for("NVIDIA A100").power_limit == 250
    assert load_settings({"app_clocks": "1215,1410"}).clocks_for("NVIDIA A100").clock is None
