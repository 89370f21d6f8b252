"""The machine under a run: its GPUs and their locks, and the load on its CPUs."""
