import pytest

pytestmark = pytest.mark.in_process
COMMAND = 'workload = "command"\nrun = ["true"]\n'


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("bench --env pined", "Did you mean 'pinned'?"),
        ("bench --suite lama", "Did you mean 'llama'?"),
        ("bench --set complie=true", "Did you mean 'compile'?"),
        ("bench --set compile=maybe", "'compile' should be a boolean, not 'maybe'"),
        ("bench --set batch_size=0", "greater than 0"),
        ("bench --set dtype=bf16", "Did you mean"),
        ("bench --set compile=[]", "is empty"),
        ("bench --set timeout=soon", "positive number"),
        ("bench --set compile", "KEY=VALUE"),
        ("bench --suite micro --set quantization=int8w", "Did you mean 'int8wo'?"),
        ("bench --suite micro --set shape=1,2,3", "MxKxN"),
        ("bench --suite llm-perf --set atention=sdpa", "Did you mean 'attention'?"),
        ("bench --suite dynamo --set model=resnet", "Did you mean"),
        ("bench --set checkout.ref=main", "unknown parameter"),
        ("ingest", "needs a file"),
        ("ingest --path gone.json", "cannot read gone.json"),
        ("bench --only nothing*", "matches no case"),
        ("bench --clock fast", "--clock"),
        ("bench --app-clocks 1215", "MEM,SM"),
        ("bench --tune requir", "Did you mean 'require'?"),
        ("bench --device tpu", "expected auto, cpu"),
        ("bench --gpu-wait soon", "90s"),
        ("bench --date 2026-13-01", "--date takes a day"),
        ("bench --date 2026-12-01", "nightly --index-url"),
        ("bench --env pinned --python python", "not both"),
        ("bench --suite", "--suite needs a value"),
        ("bench --set --plan", "--set needs a value"),
        ("bench --env=", "--env needs a value"),
        ("bench --env a --env b", "takes --env only once"),
        ("bench llama", "there is no task 'llama'"),
        ("cleanup bench --suite lama", "Did you mean 'llama'?"),
        ("bench check --last all", "--last takes a number"),
        ("bench upload --to ftp://host", "cannot upload to"),
        ("bench -- --suite micro", "nothing after `--`"),
        ("bench --resume latest", "there are no runs"),
        ("bench --results tasks.py", "not a folder"),
        ("upload --run latest", "needs a destination"),
    ],
)
def test_a_bad_flag_is_named_and_nothing_starts(project, words, message):
    project.invoke(*words.split()).expect(2, message)
    assert not project.cache.exists()
    assert not project.leftovers()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("envspecs/x.toml", 'torhc = "torch"', "Did you mean 'torch'?"),
        ("envspecs/x.toml", 'python = "3.11"', "needs 'torch' or 'from'"),
        ("envspecs/x.toml", 'torch = "torch"\ninstall = "numpy"', "'install' should be a list"),
        ("envspecs/x.toml", 'torch = "torch"\ninstall = ["-r gone.txt"]', "there is no file"),
        ("envspecs/x.toml", 'torch = "torch"\ninstall = ["."]', "has no pyproject.toml"),
        ("envspecs/x.toml", 'torch = "torch --index-ulr u"', "Did you mean '--index-url'?"),
        ("envspecs/x.toml", 'torch = "torch"\n[swap]\ninstal = "a"', "Did you mean 'install'?"),
        ("envspecs/x.toml", 'torch = "torch"\npython = 3.8', "too old"),
        ("envspecs/x.toml", 'from = "docker:ubuntu"', "image:REF"),
        ("envspecs/x.toml", 'torch = "torch"\nsuites = [llama]', "line 2"),
        ("suites/x.toml", 'workload = "lama"', "Did you mean 'llama'?"),
        ("suites/x.toml", 'workload = "llama"\n[matrix]\ncompile = true', "'matrix.compile' should be a list"),
        ("suites/x.toml", 'workload = "llama"\n[params]\nbatchsize = 2', "Did you mean 'batch_size'?"),
        ("suites/x.toml", 'workload = "command"\nrun = ["{pyton}"]', "Did you mean 'python'?"),
        ("suites/x.toml", COMMAND + "[params]\nday = 2026-01-01", "as a string"),
        ("suites/x.toml", COMMAND + "[matrix]\nn = [1, 1]", "twice"),
        ("suites/x.toml", COMMAND + "[matrix]\nn = [1]\nexclude = [{ m = 1 }]", "unknown parameter 'm'"),
        ("suites/x.toml", COMMAND + "[matrix]\nn = [1]\nexclude = [{ n = 1 }]", "every case is excluded"),
        ("suites/x.toml", COMMAND + "[matrix]\nn = [1]\nexclude = [1]", "takes tables"),
        ("suites/x.toml", COMMAND + 'results = "../*.json"', "inside {out}"),
        ("suites/x.toml", 'workload = "function"\nentry = "gone.py:f"', "there is no file"),
        ("suites/x.toml", 'workload = "function"\nentry = "f"', "FILE.py:FUNCTION"),
        ("suites/x.toml", 'workload = "torchbench"', "needs a [checkout]"),
        ("suites/x.yml", "model_params:\n- matrix_shapes: [{name: lama}]", "Did you mean 'llama'?"),
        ("suites/x.yml", "model_params:\n- matrix_shapes: [{name: custom}]", "gives no shapes"),
        ("suites/x.yml", "model_params: []\nmodel_params: []", "line 2"),
        ("suites/x.yml", "a: &a [*a, *a]", "aliases"),
        ("suites/x.yml", "benchmark_mode: training\nmodel_params: []", "'training'"),
        ("pyproject.toml", '[tool.nightbench]\ntunne = "off"', "Did you mean 'tune'?"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(project, name, content, message):
    project.write(name, content)
    flags = {"envspecs": ["--env", "x"], "suites": ["--suite", "x"]}.get(name.split("/")[0], [])
    project.invoke("bench", *flags).expect(2, name, message)


def test_the_nightbench_command_also_names_an_unknown_task_or_flag(project):
    project.nightbench("bnech").expect(2, "Did you mean 'bench'?")
    project.nightbench("bench", "--siute", "x").expect(2, "Did you mean '--suite'?")
    project.nightbench("bench", "-h").expect(0, "Example: bench", "--app-clocks", "MEM,SM")
