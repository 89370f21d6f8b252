import nightbench

nightbench.register_sessions()
