"""Where runs, acceptances and incidents are kept: a folder, or the mirror of a bucket or a branch."""
