"""Snapshots, the recovery ladder, remedies and stage changes."""
