"""Job: the `llm-perf` workload. One `generate` gives the prefill, the decode and each token's time."""

from __future__ import annotations

import copy
import importlib.util
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from . import evidence, outputs, protocol, quantization, sampling, timing
from .environment import release_of
from .memory import Memory
from .protocol import Problem, Skip
from .timers import wall_timer
from .timing import metric

_HEADROOM = 1.1  # for the cache, activations and the allocator
_GROUP = 128
_INPUT_AXIS = {"Linear": 1, "Conv1D": 0}
_TOKENS_FOR_EVIDENCE, _TRACED_TOKENS = 4, 8  # a trace of a whole generation would take hundreds of megabytes
_ENERGY_SECONDS = 2.0  # the counter moves about ten times a second


def load_model(folder: str, params: dict[str, Any], device: str) -> tuple[Any, dict[str, Any]]:
    if params["attention"] == "flash_attention_2" and importlib.util.find_spec("flash_attn") is None:
        raise Skip("flash attention needs the flash-attn package: add it to the env spec's `install`")
    dtype, subset, config = timing.dtype_for(params["dtype"], device), params["subset"], _config(folder, params)
    is_renamed = release_of(transformers.__version__) >= (4, 56)
    options = {"dtype" if is_renamed else "torch_dtype": dtype, "attn_implementation": params["attention"]}
    trusting = options | {"trust_remote_code": params["trust_remote_code"]}
    recipe = None
    if subset == "torchao":
        recipe = quantization.recipe_config(params["weights"].removeprefix("torchao-"), device, dtype)
    skeleton = _with_random_weights(config, trusting, "meta")
    details = {"parameters": sum(parameter.numel() for parameter in skeleton.parameters())}
    if subset in ("gptq", "awq"):
        _require_kernel(skeleton, config, params["weights"])
    _require_memory(skeleton, params, device)
    quantizing: dict[str, Any] = {}
    if subset in ("bnb", "gptq", "awq"):
        quantizing = {"device_map": device, "quantization_config": _scheme(params, dtype)}
    if not params["random_weights"]:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, **trusting, **quantizing)
    elif not quantizing:
        # A model that fits only once it is quantized must not reach the device before.
        model = _with_random_weights(config, trusting, "cpu" if recipe else device)
    else:
        if subset == "bnb":
            state = _with_random_weights(config, trusting, "cpu").state_dict()
        else:  # GPTQ and AWQ would need calibration. A checkpoint that claims the format, and is empty, needs none
            config.quantization_config = quantizing.pop("quantization_config").to_dict()
            state = _group_indexes(skeleton) if subset == "gptq" else {}
        model = type(skeleton).from_pretrained(None, config=config, state_dict=state, **options, **quantizing)
    if quantizing:
        return model.eval(), details | _count_quantized(model, skeleton, subset)
    if recipe:
        details.update(quantization.quantize(model, recipe, device, skip=model.get_output_embeddings()))
    return model.to(device).eval(), details


def _config(folder: str, params: dict[str, Any]) -> Any:
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=params["trust_remote_code"])
    except ValueError as error:
        if "trust_remote_code" in str(error):
            raise Skip("the model needs its own code: `--set trust_remote_code=true` runs it") from error
        raise
    longest = getattr(config, "max_position_embeddings", None)
    if longest and params["prompt_length"] + params["max_new_tokens"] > longest:
        raise Skip(f"the prompt and the new tokens exceed the model's context of {longest}")
    method = (getattr(config, "quantization_config", None) or {}).get("quant_method")
    needed = params["subset"] if params["subset"] in ("gptq", "awq") else None
    if not params["random_weights"] and method != needed:
        raise Skip(f"{params['weights']} needs {needed or 'unquantized'} weights, and these are {method or 'not'}")
    if params["random_weights"] and method:
        del config.quantization_config
    return config


def _with_random_weights(config: Any, options: dict[str, Any], device: str) -> Any:
    try:
        with torch.device(device):
            return transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config), **options)
    except ValueError as error:
        if "does not support" in str(error):
            raise Skip(str(error).split(". ")[0]) from error
        raise


def _kernel_of(weights: str) -> str:
    return weights.split("-", 2)[2].replace("-", "_")


def _require_kernel(skeleton: Any, config: Any, weights: str) -> None:
    group = (getattr(config, "quantization_config", None) or {}).get("group_size", _GROUP)
    if odd := [width for width in _input_widths(skeleton).values() if width % group]:  # a group of -1 is a whole row
        raise Skip(f"{weights} needs layers whose widths are multiples of {group}, and this model has {odd[0]}")
    backends = importlib.import_module("gptqmodel.utils.backend").BACKEND
    if not any(backend.value.endswith(_kernel_of(weights)) for backend in backends):
        raise Skip(f"the installed GPTQModel has no {_kernel_of(weights)} kernel")


def _input_widths(skeleton: Any) -> dict[str, int]:
    """The input width of each layer that gets quantized, by its name."""
    head = skeleton.get_output_embeddings()
    return {
        name: module.weight.shape[axis]
        for name, module in skeleton.named_modules()
        if (axis := _INPUT_AXIS.get(type(module).__name__)) is not None and module is not head
    }


def _require_memory(skeleton: Any, params: dict[str, Any], device: str) -> None:
    full = sum(parameter.nbytes for parameter in skeleton.parameters())
    needs = {device: full}
    if params["subset"] != "unquantized":
        bits, head = 8 if "8" in params["weights"].replace("128", "") else 4, skeleton.get_output_embeddings()
        linear = [m.weight for m in skeleton.modules() if isinstance(m, torch.nn.Linear) and m is not head]
        needs = {device: full - sum(weight.nbytes - weight.numel() * bits // 8 for weight in linear)}
        if params["subset"] == "torchao" or (params["subset"] == "bnb" and params["random_weights"]):
            needs["cpu"] = full
    for where, size in needs.items():
        if (needed := size * _HEADROOM) > (free := timing.free_memory_bytes(where)):
            raise Skip(f"the model is too large: it needs {needed / 1e9:.1f} GB on {where}, of {free / 1e9:.1f} GB")


def _scheme(params: dict[str, Any], dtype: torch.dtype) -> Any:
    """transformers' config for a format that it quantizes to itself."""
    if params["weights"] == "8bit-bnb":
        return transformers.BitsAndBytesConfig(load_in_8bit=True)
    if params["subset"] == "bnb":
        return transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=dtype)
    kernel = _kernel_of(params["weights"])
    kind = transformers.GPTQConfig if params["subset"] == "gptq" else transformers.AwqConfig
    return kind(bits=4, group_size=_GROUP, backend=kernel, **({"format": "gemv"} if kernel == "gemv" else {}))


def _group_indexes(skeleton: Any) -> Any:
    """GPTQ's kernels index with these, so unlike the weights they cannot be left as the memory happens to be."""
    widths = _input_widths(skeleton)
    return {f"{name}.g_idx": torch.arange(width, dtype=torch.int32) // _GROUP for name, width in widths.items()}


def _count_quantized(model: Any, skeleton: Any, subset: str) -> dict[str, int]:
    linear = {name: type(module) for name, module in skeleton.named_modules() if type(module).__name__ in _INPUT_AXIS}
    after = dict(model.named_modules())
    quantized = sum(type(after.get(name)) is not kind for name, kind in linear.items())
    if not quantized:
        raise Problem(f"{subset} quantized none of the {len(linear)} linear layers")
    return {"quantized_layers": quantized, "linear_layers": len(linear)}


class Generation:
    def __init__(self, model: Any, params: dict[str, Any], device: str) -> None:
        self.model, self.device = model, device
        self.logits: list[Tensor] = []  # of the prefill, and of the last token
        vocab = model.get_input_embeddings().num_embeddings
        self.prompt = torch.randint(vocab, (params["batch_size"], params["prompt_length"]), device=device)

    def generate(self, count: int) -> list[float]:
        """Returns the seconds that each token took."""
        watch, self.logits = timing.Stopwatch(self.device), []

        def mark(_: Tensor, logits: Tensor) -> Tensor:
            watch.mark()
            self.logits[1:] = [logits]
            return logits

        # With no end token, every call does the same work.
        self.model.generation_config = transformers.GenerationConfig(max_new_tokens=count, pad_token_id=0)
        watch.mark()
        processors = transformers.LogitsProcessorList([mark])
        self.model.generate(self.prompt, attention_mask=torch.ones_like(self.prompt), logits_processor=processors)
        if len(laps := watch.laps()) != count:
            raise Problem(f"generate() made {len(laps)} tokens instead of {count}")
        return laps

    def prefill_logits(self) -> Tensor:
        self.generate(1)
        return self.logits[0]


@torch.no_grad()
def run(params: dict[str, Any], device: str, folder: str) -> dict[str, Any]:
    is_probed = outputs.is_probed()
    timing.seed_everything(params["seed"])
    (model, details), load_seconds = timing.timed(lambda: load_model(folder, params, device), device)
    generation, batch, count = Generation(model, params, device), params["batch_size"], params["max_new_tokens"]
    if is_probed:
        return outputs.probe(generation.prefill_logits)
    # Packed GPTQ and AWQ weights that nobody computed mean nothing, and neither does their output.
    has_meaning, seen = not (params["random_weights"] and params["subset"] in ("gptq", "awq")), outputs.Outputs()

    def a_few_tokens() -> None:
        generation.generate(min(count, _TOKENS_FOR_EVIDENCE))

    memory = Memory(a_few_tokens, device)
    joules = timing.joules_counter() if device == "cuda" else None
    at_start, shares_the_counter = [], protocol.takes_turns()  # with the other side of a comparison
    calls: list[list[float]] = []

    def begin() -> None:
        calls.clear()
        memory.begin()
        if device != "cpu":
            timing.reset_gpu_peak(device)
        at_start.append(joules() if joules else 0.0)

    timer = wall_timer(lambda: calls.append(generation.generate(count)), device)
    [seconds], sampled = sampling.sample([timer], params["max_seconds"], begin)
    used = (joules() - at_start[0]) / len(calls) if joules else None
    details["token_times_over_wall_time"] = statistics.fmean(map(sum, calls)) / statistics.fmean(seconds)
    if has_meaning and generation.logits[-1].isnan().any():
        raise Problem("the logits hold NaN")
    metrics = {
        "decode throughput": metric("tok/s", "higher", (batch * (count - 1) / sum(laps[1:]) for laps in calls)),
        "decode latency": timing.milliseconds(sum(laps[1:]) for laps in calls),
        "per-token latency": timing.milliseconds(statistics.median(laps[1:]) for laps in calls),
        "prefill latency": timing.milliseconds(laps[0] for laps in calls),
        "prefill throughput": metric("samples/s", "higher", (batch / laps[0] for laps in calls)),
    }
    peak = None
    if device != "cpu":
        gpu = getattr(torch, device)
        peak, details["reserved_mb"] = gpu.max_memory_allocated(), gpu.max_memory_reserved() / 1e6
    else:
        details["resident_mb"] = timing.resident_peak_bytes() / 1e6
    if joules and used:
        if shares_the_counter:
            used = _joules_per_call(lambda: generation.generate(count), joules)
        prefill = _joules_per_call(lambda: generation.generate(1), joules)
        metrics["prefill energy"] = metric("J", "lower", [prefill])
        metrics["decode energy"] = metric("J", "lower", [max(used - prefill, 0.0)])
    if has_meaning:  # only the prefill's: later tokens are chosen, and so may differ by rounding alone
        seen.add(generation.logits[0])
    memory.end(wall_timer(lambda: generation.generate(count), device), seconds, sampled)
    memory.trace()
    evidence.record(a_few_tokens, device, memory=memory.lines)
    if params["profile"]:
        evidence.save_trace(lambda: generation.generate(min(count, _TRACED_TOKENS)), device)
    details.update(sampled, load_seconds=load_seconds)
    return {"metrics": metrics | memory.metrics("MB", peak), "details": details, "output": seen.as_json()}


def _joules_per_call(work: timing.Work, joules: Callable[[], float]) -> float:
    before, deadline, calls = joules(), time.monotonic() + _ENERGY_SECONDS, 0
    while time.monotonic() < deadline:
        work()
        calls += 1
    return (joules() - before) / calls
