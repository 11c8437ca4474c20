"""What concerns the trial as a whole: its spec, its checks, its recipe and its folder."""
