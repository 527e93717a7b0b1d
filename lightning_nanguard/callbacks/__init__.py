"""The public callbacks. They decide when; the packages below them decide what."""
