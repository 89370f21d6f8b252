"""Running a matrix of cells: from GitHub Actions, or on Slurm."""
