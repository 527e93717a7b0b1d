"""What the callbacks of one fit share: Lightning's hooks, the one read of each update, and its listeners."""
