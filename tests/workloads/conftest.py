from support.in_process_worker import probe_in_process, without_inductor, worker_in_process  # noqa: F401
