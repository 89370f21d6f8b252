"""The `llama` workload: its parameters, and the prompt as tokens."""

import dataclasses
import platform
import random
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from nightbench.base.errors import BadInput, CheckpointFailure
from nightbench.checkpoints.ref import DEFAULT_MODEL, ModelRef
from nightbench.checkpoints.source import Source
from nightbench.model.run import TorchRecord
from nightbench.workloads.base import Case, CaseContext, Dtype, Measurement, Text, TimedParameters, Workload
from nightbench.workloads.torchao import TORCHAO_PACKAGES, check_recipe, recipe_needs_gpu

_DEFAULT_PROMPT = "Hello, my name is"
_STAND_IN_PROMPT_LENGTH = 6
_SHORT_SPINS = {"GOMP_SPINCOUNT": "3000"}  # about 0.1 ms on x86-64, which outlasts the Python between two blocks


class Parameters(TimedParameters):
    model: Text = DEFAULT_MODEL
    revision: Text | None = None
    dtype: Dtype = "auto"
    compile: bool = False
    compile_prefill: bool = False
    compile_scope: Literal["auto", "block", "model"] = "auto"
    matvec: Literal["auto", "reduction", "linear"] = "auto"
    freezing: bool = False
    cpp_wrapper: bool = False
    autotune: bool = False
    quantization: Annotated[str, AfterValidator(lambda name: check_recipe(name, "none"))] = "none"
    batch_size: PositiveInt = 1
    prompt: Text = _DEFAULT_PROMPT
    prompt_length: PositiveInt | None = None
    max_new_tokens: PositiveInt = 200
    temperature: NonNegativeFloat = 0.8
    top_k: PositiveInt = 200
    num_samples: PositiveInt | None = None
    max_seconds: PositiveFloat = 10.0

    @model_validator(mode="after")
    def _options_agree(self) -> Self:
        if self.freezing and self.compile_scope == "block":
            raise ValueError("freezing builds the weights into the graph, so it needs compile_scope=model")
        return self


class LlamaWorkload(Workload):
    parameters = Parameters

    def fit(self, case: Case, device: str, torch: TorchRecord | None) -> Case:
        # Version 2 has inductor's attention on a GPU. On a CPU it reads two rows at once, and its threads spin less.
        moved = _is_tuned(case) and (device == "cpu" or case.params["matvec"] == "auto")
        return dataclasses.replace(super().fit(case, device, torch), version=2 if moved else self.version)

    def packages(self, case: Case) -> list[str]:
        return [] if case.params["quantization"] == "none" else TORCHAO_PACKAGES

    def needs_gpu(self, case: Case) -> str | None:
        return recipe_needs_gpu(case.params["quantization"])

    def model(self, case: Case) -> ModelRef:
        return case.model_ref

    def check_model(self, case: Case, source: Source) -> None:
        _check_context(case, source, case.params["prompt_length"] or 1)

    def measure(self, case: Case, context: CaseContext) -> Measurement:
        source = context.sources[self.model(case)]
        prompt = _prompt_tokens(case, source, context)
        _check_context(case, source, len(prompt))
        if context.device == "cpu" and _is_tuned(case):
            context = _with_short_spins(context)
        model = {"pth": str(source.pth), "architecture": dataclasses.asdict(source.architecture)}
        measurement = context.run_worker("llama", params=case.params, device=context.device, prompt=prompt, **model)
        measurement.details["checkpoint"] = {"model": case.params["model"], "revision": source.commit}
        return measurement


def _is_tuned(case: Case) -> bool:
    return bool(case.params["compile"] and case.params["matvec"] != "linear")


def _with_short_spins(context: CaseContext) -> CaseContext:
    """A compiled token passes some 450 OpenMP barriers, and by default a thread spins at each for up to 10 ms.

    When another process takes a core, the spinning keeps the awaited thread from running at all.
    """
    is_chosen = context.interpreter.all_variables().keys() & {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"}
    return context if is_chosen or platform.machine() != "x86_64" else context.with_variables(_SHORT_SPINS)


def _check_context(case: Case, source: Source, prompt_length: int) -> None:
    longest = source.architecture.rope.longest_context
    if prompt_length + case.params["max_new_tokens"] > longest:
        raise BadInput(
            f"{case.title}: the prompt and {case.params['max_new_tokens']} new tokens exceed the model's context "
            f"of {longest}. Lower max_new_tokens or prompt_length"
        )


def _prompt_tokens(case: Case, source: Source, context: CaseContext) -> list[int]:
    length, vocab = case.params["prompt_length"], source.architecture.vocab
    tokenizer_file = source.folder / "tokenizer.json"
    if not tokenizer_file.is_file():
        if case.params["prompt"] != _DEFAULT_PROMPT:
            raise CheckpointFailure(f"a prompt text needs {tokenizer_file}. Add it, or set prompt_length instead")
        if length is None:
            length = _STAND_IN_PROMPT_LENGTH
            context.runtime.console.warn(f"{source.folder} has no tokenizer.json: the prompt is {length} random tokens")
        return random.Random(case.params["seed"]).choices(range(vocab), k=length)
    from tokenizers import Tokenizer

    try:
        tokens: list[int] = Tokenizer.from_file(str(tokenizer_file)).encode(case.params["prompt"]).ids
    except Exception as error:  # the library raises nothing narrower
        raise CheckpointFailure(f"{tokenizer_file} is damaged: {error}") from error
    if not tokens or max(tokens) >= vocab:
        raise CheckpointFailure(f"{tokenizer_file} turns the prompt into no tokens, or tokens that the model lacks")
    return [tokens[index % len(tokens)] for index in range(length or len(tokens))]
