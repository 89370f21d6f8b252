"""The checks that need only torch: the timers, the quantized kernels, and each shipped workload on tiny weights."""

import statistics
from pathlib import Path
from typing import Any

import tomli_w

from nightbench.checkpoints.tiny import save_tiny_llama
from nightbench.investigate.selftest.trials import Failed, Trials
from nightbench.model.run import CaseRecord

_TOLERANCE, _TOLERANCE_SECONDS = 0.1, 3e-6
_TOKENS_SHARE = (0.8, 1.01)  # of `generate`'s wall time, which also has its set-up
_GENERATION = {"model": "./model", "prompt_length": 8, "max_new_tokens": 16}
_DYNAMO = {"model": "distilgpt2", "layers": 1, "batch_size": 1, "sequence_length": 16, "max_seconds": 1}
# A CPU takes most of a minute for each compilation, so it gets fewer.
_SUITES: dict[str, dict[str, dict[str, Any]]] = {
    "cuda": {
        "llama": {"params": _GENERATION | {"num_samples": 2, "compile": True, "profile": True}},
        "micro": {
            "params": {"shape": "256x1024x1024", "compile_mode": "max-autotune-no-cudagraphs", "max_seconds": 1},
            "matrix": {"seed": [1, 2]},
            "env": {"TORCHINDUCTOR_FORCE_DISABLE_CACHES": "1"},
        },
        "dynamo": {"params": _DYNAMO | {"mode": "training"}},
        "llm-perf": {"params": _GENERATION | {"weights": "float16", "max_seconds": 2}},
    },
    "cpu": {
        "llama": {"params": _GENERATION | {"num_samples": 2, "dtype": "float32"}},
        "micro": {"params": {"shape": "2x64x64", "dtype": "float32", "compile_mode": "eager", "max_seconds": 0.3}},
        "dynamo": {"params": _DYNAMO},
        "llm-perf": {"params": _GENERATION | {"weights": "float32", "max_seconds": 0.5}},
    },
}


def write_suites(folder: Path) -> list[str]:
    """For both devices, as only the environment's torch can say which it will be. Each name ends in its device."""
    save_tiny_llama(folder / "model")
    paths = []
    for device, suites in _SUITES.items():
        for workload, content in suites.items():
            paths.append(folder / f"{workload}-{device}.toml")
            paths[-1].write_text(tomli_w.dumps({"workload": workload, **content}), encoding="utf-8")
    return list(map(str, paths))


def timer(trials: Trials) -> str:
    readings = trials.readings["timer"] = trials.job("timer_check", device=trials.device)["readings"]
    return judge_timer(readings)


def judge_timer(readings: list[dict[str, Any]]) -> str:
    def excess(reading: dict[str, Any]) -> float:
        allowed = max(_TOLERANCE * reading["reference"], _TOLERANCE_SECONDS)
        return float(abs(reading["read"] - reading["reference"]) / allowed)

    worst = max(readings, key=excess)
    text = f"{worst['what']} of {worst['reference'] * 1e6:.1f} us read {worst['read'] * 1e6:.1f} us"
    if not excess(worst) <= 1:
        raise Failed(f"{text}, which is off by more than {_TOLERANCE:.0%}")
    return f"{len(readings)} readings are within {_TOLERANCE:.0%} or 3 us. At worst, {text}"


def quantized_kernels(trials: Trials) -> str:
    trials.require_cuda()
    kernels = trials.readings["quantized kernels"] = trials.job("quantized_kernels", device="cuda")["kernels"]
    for kernel in kernels:
        if kernel["error"] and not kernel["skipped"]:
            raise Failed(f"{kernel['name']} fails, and its cases would not be skipped: {kernel['error']}")
        if kernel["skipped"] and not kernel["error"]:
            raise Failed(f"{kernel['name']} works, and its cases would be skipped: {kernel['skipped']}")
    failing = ", ".join(kernel["name"] for kernel in kernels if kernel["error"])
    return f"cases are skipped exactly where a kernel fails ({failing or 'nowhere'})"


def llama(trials: Trials) -> str:
    [case] = trials.cases("llama")
    if trials.device != "cuda":
        return _with_flags(f"decodes {_median(case, 'tok/s'):.0f} tokens/s, eagerly", case)
    details = case.details
    if lost := case.flags.get("no-cuda-graphs"):
        raise Failed(lost)
    if (launches := details["graph_launches_per_token"]) != 1:
        raise Failed(f"decoding launched {launches:g} CUDA graphs per token, not 1")
    return _with_flags(
        f"one CUDA graph per token; agrees with eager to {details['agreement_with_eager_db']:.0f} dB", case
    )


def micro(trials: Trials) -> str:
    cases = trials.cases("micro")
    times = [_median(case, "time") for case in cases]
    text = f"a linear layer takes {' and '.join(f'{time * 1e3:.1f}' for time in times)} us"
    luck = f" after two cold compilations: autotuning's luck is {max(times) / min(times) - 1:.1%}"
    return _with_flags(text + luck * (len(times) > 1), cases[-1])


def dynamo(trials: Trials) -> str:
    [case] = trials.cases("dynamo")
    errors = case.details.get("errors_against_float64") or {}
    texts = [f"{name} {error['compiled']:.1e} (eager {error['eager']:.1e})" for name, error in errors.items()]
    verdict = case.details.get("unchecked") or "compiled agrees with eager"
    return _with_flags(verdict + (f". Errors against float64: {', '.join(texts)}" if texts else ""), case)


def llm_perf(trials: Trials) -> str:
    [case] = trials.cases("llm-perf")
    share = case.details["token_times_over_wall_time"]
    text = f"the tokens' times sum to {share:.0%} of the wall time"
    if not _TOKENS_SHARE[0] <= share <= _TOKENS_SHARE[1]:
        raise Failed(text)
    if "decode energy" in case.metrics:
        if (joules := _median(case, "decode energy")) <= 0:
            raise Failed("the card's energy counter did not rise")
        text += f"; decoding took {joules:.2g} J"
    elif trials.device == "cuda":
        text += "; the card gives no energy reading"
    return _with_flags(text, case)


def _median(case: CaseRecord, metric: str) -> float:
    return statistics.median(case.metrics[metric].samples)


def _with_flags(text: str, case: CaseRecord) -> str:
    return "; ".join([text, *(f"flagged {name}: {reason}" for name, reason in case.flags.items())])
