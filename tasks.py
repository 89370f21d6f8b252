import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "bench"))

import nightbench

namespace = nightbench.task_namespace()
