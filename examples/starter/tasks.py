import nightbench

namespace = nightbench.task_namespace()
