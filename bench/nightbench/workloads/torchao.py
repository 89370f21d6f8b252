"""What the host knows of torchao: the names of its recipes, and its microbenchmark YAML as rows for `micro`."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import Field, PositiveInt, model_validator

from nightbench.base.errors import BadInput, suggest
from nightbench.specs.documents import Model, read_text, validate

TORCHAO_PACKAGES = ["torchao", "numpy"]  # torchao imports NumPy without declaring it

_INTX = "int8_dynamic_activation_intx_weight"
_RECIPE = re.compile(
    r"int8wo|int8dq(_prefill_wo_decode)?|float8wo|float8dq(-tensor|-row)?|int4wo(-(32|64|128|256)(-hqq)?)?"
    rf"|{_INTX}-[1-8]-\d+-([Tt]rue|[Ff]alse|[01])"
)
_EXAMPLES = ("int8wo", "int8dq", "float8wo", "float8dq-tensor", "float8dq-row", "int4wo-128", f"{_INTX}-4-32-true")
MOST_VALUES = 1_000_000  # in a YAML file, with its aliases expanded
_LONG = (16384, 128000)
# The Ms, and the (K, N) pairs, of each model's linear layers.
_MODEL_SHAPES = {
    "llama": ((16384,), ((8192, 1280), (1024, 8192), (8192, 7168), (3584, 8192))),
    "llama4": (_LONG, ((8192, 5120), (8192, 8192), (8192, 1024))),
    "deepseek_v3_236b": (_LONG, ((1536, 5120), (7168, 7168))),
    "deepseek_v3_671b": (_LONG, ((2048, 7168), (7168, 7168))),
    "qwen3_32b": (_LONG, ((5120, 5120), (5120, 640))),
    "gemma3_27b": (_LONG, ((4096, 4096), (4096, 1024))),
}
_POWERS = {"pow2": (10, 14), "pow2_extended": (10, 14), "small_sweep": (10, 14), "sweep": (8, 15)}
_Power = Annotated[int, Field(ge=1, le=30)]


def check_recipe(name: str, unquantized: str) -> str:
    if name != unquantized and not _RECIPE.fullmatch(name):
        raise ValueError(f"unknown recipe '{name}'. {suggest(name, (unquantized, *_EXAMPLES))}")
    return name


def recipe_needs_gpu(name: str) -> str | None:
    return name if name.startswith(("int4wo", "float8dq")) else None


class _Shapes(Model):
    name: Literal["custom", *_MODEL_SHAPES, *_POWERS]  # type: ignore[valid-type]
    shapes: list[Annotated[list[PositiveInt], Field(min_length=3, max_length=3)]] = []
    min_power: _Power | None = None
    max_power: _Power | None = None

    @model_validator(mode="after")
    def _gives_shapes(self) -> Self:
        if not any(self.expand()):
            raise ValueError(f"'{self.name}' gives no shapes. Check `shapes`, or `min_power` and `max_power`")
        return self

    def expand(self) -> Iterator[tuple[int, ...]]:
        if self.name == "custom":
            return map(tuple, self.shapes)
        if self.name in _MODEL_SHAPES:
            return ((m, *pair) for m, pair in itertools.product(*_MODEL_SHAPES[self.name]))
        lowest, highest = _POWERS[self.name]
        sizes = [2**power for power in range(self.min_power or lowest, (self.max_power or highest) + 1)]
        if self.name == "sweep":
            return itertools.product(sizes, repeat=3)
        if self.name == "small_sweep":
            return itertools.combinations_with_replacement(sizes, 3)
        halves = (2, 3) if self.name == "pow2_extended" else (2,)
        return ((size * count // 2,) * 3 for size in sizes for count in halves)


class _Entry(Model):
    name: str | int | None = None
    matrix_shapes: Annotated[list[_Shapes], Field(min_length=1)]
    high_precision_dtype: str = "torch.bfloat16"
    use_torch_compile: bool = True
    torch_compile_mode: str | None = None
    device: str | None = None
    model_type: str = "linear"
    enable_profiler: bool = False
    enable_memory_profiler: bool = False  # memory is always measured

    def params(self) -> dict[str, object]:
        return {
            "model_type": self.model_type,
            "dtype": self.high_precision_dtype.removeprefix("torch."),
            "compile_mode": (self.torch_compile_mode or "default") if self.use_torch_compile else "eager",
            "device": self.device,
            "profile": self.enable_profiler,
        }


class _Config(Model):
    benchmark_mode: Literal["inference"] = "inference"
    output_dir: str | None = None  # results go to the run
    quantization_config_recipe_names: list[str] | None = None
    sparsity_config_recipe_names: list[str | None] | None = None
    model_params: Annotated[list[_Entry], Field(min_length=1)]


class _Loader(yaml.SafeLoader):
    def construct_yaml_int(self, node: yaml.ScalarNode) -> Any:
        """To YAML 1.1, a bare 2:4 is 124, in base 60."""
        return node.value if ":" in node.value else super().construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_yaml_int)


def _check_nodes(root: yaml.Node | None, path: Path) -> None:
    """Refuses aliases that expand without bounds, and a key that stands twice, of which YAML would keep the last."""
    waiting = [root]
    for _ in range(MOST_VALUES + 1):
        if not waiting:
            return
        if isinstance(node := waiting.pop(), yaml.SequenceNode):
            waiting += node.value
        elif isinstance(node, yaml.MappingNode):
            waiting += itertools.chain.from_iterable(node.value)
            seen: dict[object, yaml.Node] = {}
            for key, _ in node.value:
                if isinstance(key, yaml.ScalarNode) and seen.setdefault(key.value, key) is not key:
                    raise BadInput(f"{path}, line {key.start_mark.line + 1}: the key '{key.value}' stands twice")
    raise BadInput(f"{path}: with its aliases expanded, it has over {MOST_VALUES:,} values, which is the limit")


def read_torchao_config(path: Path) -> Iterator[dict[str, object]]:
    try:
        loader = _Loader(read_text(path))
        _check_nodes(root := loader.get_single_node(), path)
        content = root and loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise BadInput(f"{path}{line}: this is not valid YAML: {error.problem}") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not valid YAML: {error}") from error
    if not isinstance(content, dict):
        raise BadInput(f"{path}: a YAML suite is torchao's microbenchmark config, with 'model_params' at its top")
    config = validate(_Config, content, str(path))
    recipes = [{"quantization": name} for name in config.quantization_config_recipe_names or ["baseline"]]
    for name in filter(None, config.sparsity_config_recipe_names or []):
        recipes.append({"sparsity": "2:4" if name.startswith("semi") else name})
    for entry in config.model_params:
        for shape in itertools.chain.from_iterable(shapes.expand() for shapes in entry.matrix_shapes):
            yield from ({**entry.params(), "shape": "x".join(map(str, shape)), **recipe} for recipe in recipes)
