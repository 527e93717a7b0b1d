"""Replay of a failed step, to find where its harmful value was born and why."""
