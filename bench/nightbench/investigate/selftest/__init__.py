"""`selftest`: proves on this machine that the timers, the flags and the shipped workloads work."""
