"""Snapshots, the recovery ladder and the remedies."""
