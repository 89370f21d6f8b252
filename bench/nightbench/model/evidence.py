"""What one call of a case ran, and under which settings. worker/evidence.py records it, and may leave any part out."""

import statistics
from enum import StrEnum

from pydantic import Field

from nightbench.model.run import Output, Record

PROFILE, SYMBOLS = "the profile", "native symbols"  # their keys in `Evidence.lacks`


class PartKind(StrEnum):
    OPERATOR = "operator"
    PYTHON = "python"  # a function of the user's, with what it calls
    FUNCTION = "function"  # one of a library's that has changed, or is called more or less often
    GENERATED = "generated"  # inductor's code
    WRAPPER = "wrapper"  # what torch.compile runs around that code
    COMPILING = "compiling"


class Row(Record):
    """An operator on one kind of input, or the time that a function spent outside any operator. All is per call."""

    kind: PartKind = PartKind.OPERATOR
    name: str
    seconds: float
    count: float = 0
    within: str = ""  # the operator that called it
    dtypes: str = ""
    shapes: str = ""
    strides: str = ""
    kernels: list[str] = []
    launches: list[float] = []  # of each kernel
    kernel_seconds: list[float] = []  # likewise. Of the time in which several streams ran, `seconds` has only a share
    file: str = ""
    line: int = 0
    samples: int = 0  # of the stack
    function: str = ""  # the innermost function of those samples, by its key in `Calls`
    site: int | None = None  # of an operator: the one in `Calls` that it is most often called from

    @property
    def inputs(self) -> str:
        """As in `float32 [8,8]`."""
        return f"{', '.join(dict.fromkeys(self.dtypes.split(', ')))} {self.shapes[:100]}".strip()


class Wait(Record):
    """A call in which the host waits for the GPU."""

    name: str
    within: str
    count: float = 0
    seconds: float = 0
    idle: float = 0  # the GPU's pauses during and directly after it


class Idle(Record):
    """The time in which no stream of the GPU ran. In a trace without a GPU, the time outside any operator."""

    by_step: list[float]
    queued: float  # the part in which the next kernel had been launched
    inside: dict[str, float]  # by each operator, label or function that the host was in, the outer ones first
    waits: list[Wait]

    @property
    def seconds(self) -> float:
        return statistics.fmean(self.by_step)


class Symbol(Record):
    """A native function inside one operator, or outside any."""

    within: str
    library: str
    name: str  # empty where the library has no symbols
    size: int  # of its machine code
    samples: int
    seconds: float  # of all threads, per call
    vector_samples: dict[int, int] = {}  # by the bits of the vectors that the sampled instruction works on


class CompilerEvent(Record):
    """A graph break, or the recompiling of a function."""

    reason: str
    file: str
    line: int
    source: str = ""  # the line that breaks
    function: str | None = None  # that breaks
    name: str = ""  # of the function that is recompiled
    failed_guards: int = 0


class Compiler(Record):
    graphs: int = 0
    graph_breaks: list[CompilerEvent] = []
    recompiles: list[CompilerEvent] = []
    cuda_graphs: bool = False
    digest: str | None = None  # of the generated code, as are the rest
    kernels: int = 0
    loops: int = 0
    buffers: int = 0
    helpers: list[str] = []  # the functions that it calls
    inputs: dict[str, str] = {}


class Line(Record):
    """Of the work's own Python. It is empty where none is known."""

    file: str = ""
    line: int = 0
    function: str = ""
    source: str = ""
    operator: str = ""

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}" if self.file else ""


class Site(Line):
    phase: str = ""  # of a training step, as in `in the backward pass`

    @property
    def where(self) -> str:
        """As in ` at train.py:20, in the backward pass`."""
        place = f" at {self.place}" if self.place else ""
        return f"{place}, {self.phase}" if self.phase else place


class Origin(StrEnum):
    OWN = "own"  # the user's
    PACKAGE = "package"
    STANDARD = "standard"
    GENERATED = "generated"


class Function(Record):
    origin: Origin
    line: int
    digest: str  # of its source
    is_wrapper: bool = False  # it takes any arguments, as a decorator's function does

    @property
    def is_of_a_library(self) -> bool:
        return self.origin in (Origin.PACKAGE, Origin.STANDARD)


class Calls(Record):
    """Who calls whom in one call. A function's key is FILE:NAME, an operator's its name, and the timer's empty."""

    functions: dict[str, Function]
    # The caller, the nearest caller that is no wrapper, the callee, the number of the site, and how often.
    edges: list[tuple[str, str, str, int, int]]
    sites: list[Site]
    has_qualified_names: bool = True  # as Python has from 3.11 on


class Holding(Line):
    amount: int


class Allocations(Record):
    at_peak: list[Holding] = []  # bytes
    kept: list[Holding] = []  # bytes that outlive the call
    keepers: list[Holding] = []  # items that are added to a container which grows with each call


class Kernel(Record):
    """A kernel as it was compiled. Of one that is not Triton's, only some facts are known."""

    name: str
    facts: dict[str, int]  # by the names of their metrics
    instructions: dict[str, int] = {}  # how many of each kind its machine code has
    lines: list[Holding] = []  # how many of those come from each
    operations: dict[str, int] = {}  # how many of each kind Triton's IR for the GPU has
    buffers: list[tuple[str, str]] = []  # in shared memory: each one's shape and type, and its line
    ir_digest: str = ""
    arguments: dict[str, str] = {}  # their types or constant values, and the compiler's options
    source: str = ""
    assembler: str = ""  # the version of ptxas


class Step(Line):
    """One result of an operator."""

    is_input: bool = False  # then it is a tensor of the set-up, which the operator is the first to read
    inputs: list[int] = []  # the numbers of earlier steps
    module: str = ""
    arguments: dict[str, str] = {}  # those that are no tensors
    shape: list[int]
    rtol: float
    odd: int  # how many values are not finite
    numbers: list[float]  # as in a fingerprint


class Trail(Record):
    """What a probe has noted of a case's first calls."""

    steps: list[Step]
    results: list[int]  # the steps whose values leave a call
    output: Output | None


class Evidence(Record):
    memory: Allocations | None = None
    operators: list[Row] | None = None  # none without a profile
    functions: list[Row] = []
    symbols: list[Symbol] = []
    idle: Idle | None = None
    kernels: list[Kernel] = []
    kernel_code: list[tuple[str, str]] = []  # Triton's IR, by the kernel's name
    by_step: dict[str, list[float]] = {}  # of a whole trace: each operator's seconds
    kernels_by_step: dict[str, list[float]] = {}  # and those of its kernels
    call_graph: Calls | None = None
    sources: list[tuple[str, str]] = []  # of the packages' functions, by key
    packages: list[str] | None = None  # those whose Python the call runs
    build: dict[str, str] = {}
    timeline: list[tuple[str, str, float, float, str]] = []  # each span's name, track, start, length and shapes
    device: str = "cpu"
    yardstick: float = 1.0  # the seconds of a fixed piece of Python, which tell a slow machine from slow code
    compiler: Compiler = Field(default_factory=Compiler)
    compiles_in_calls: bool = False
    code: list[str] = []
    settings: dict[str, object] = {}
    variables: dict[str, str] | None = None
    libraries: dict[str, str] = {}
    config: dict[str, object] = {}  # of inductor and dynamo
    lacks: dict[str, str] = {}  # what could not be recorded, and why
    shortened: list[str] = []  # the fields that were cut short


class Steps(Record):
    """Some steps of someone's trace."""

    names: list[str]
    seconds: list[float]
    busy: list[float]  # the seconds in which any stream ran
    evidence: Evidence


class TraceTotals(Record):
    """Of a whole file, also outside its steps."""

    file: str
    cards: list[str]
    steps: int  # that the profiler has marked, and that hold work
    steps_with_lost_kernels: list[str]  # they are left out, unless no other step is there
    kernels: int
    kernel_microseconds: float
    kernels_with_operator: int
    kernels_launched_earlier: int  # before the trace begins
    busy_microseconds: float  # of kernels and copies, with streams that overlap counted once


class Trace(Record):
    totals: TraceTotals
    every: Steps
    usual: Steps  # without those that take far longer than most, as one that warms up does
