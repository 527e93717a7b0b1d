"""The guard during a fit: keep, check, agree, and then diagnose, recover, report."""
