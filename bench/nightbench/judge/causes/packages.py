"""The cause that names the packages whose versions differ."""

import re
from collections.abc import Sequence

from nightbench.base.words import counted, listed
from nightbench.judge.causes.parts import differing
from nightbench.model.evidence import Evidence
from nightbench.model.verdict import Cause, CauseKind, Verdict

_MOST_PACKAGES = 4
# In the names of the operators, kernels and native code that belong to each.
_SIGNS = {"Math Kernel Library": r"mkl_", "MKL-DNN": r"dnnl|mkldnn|onednn", "CuDNN": "cudnn", "OpenMP": r"^lib[gi]?omp"}
_SIGNS |= {"numpy": r"^_multiarray|openblas"}


def package_cause(verdict: Verdict, sides: Sequence[Evidence], is_of_speed: bool) -> Cause:
    """Those that the call runs, where the evidence knows that, with torch's libraries after the first."""
    changed = dict(sorted(verdict.packages.items(), key=lambda item: None in item[1]))
    first, unused = next(iter(changed)), 0
    if len(sides) == 2 and is_of_speed and all(side.packages is not None for side in sides):
        unused = len(changed) - len(changed := {name: both for name, both in changed.items() if _runs(name, sides)})
    libraries = differing(sides[0].libraries, sides[1].libraries) if len(sides) == 2 else {}
    named = [*list(changed.items())[:1], *((name, both) for name, both in libraries.items() if _runs(name, sides))]
    said = [f"{name} {old or 'absent'} -> {new or 'absent'}" for name, (old, new) in (dict(named) | changed).items()]
    texts = [f"the versions differ: {listed(said, _MOST_PACKAGES)}"] if said else []
    if unused:
        texts.append(f"{counted(unused, 'package')} that the call does not run {'differ' if unused > 1 else 'differs'}")
    return Cause(CauseKind.PACKAGE, next(iter(changed), first), "; ".join(texts))


def _runs(name: str, sides: Sequence[Evidence]) -> bool:
    """Whether the call runs a package, or a library that torch is built with."""
    if name == "torch" or any(name in (side.packages or ()) for side in sides):
        return True
    if name.endswith("triton") or name.startswith(("nvidia-", "CUDA")):
        return any(side.device != "cpu" for side in sides)
    ran = [f"{row.library} {row.name}" for side in sides for row in side.symbols]
    ran += [" ".join([row.name, *row.kernels]) for side in sides for row in side.operators or ()]
    return any(map(re.compile(_SIGNS.get(name) or rf"^{re.escape(name)} ").search, ran))
