"""The public callbacks, a file each."""
