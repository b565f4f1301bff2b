"""Being a daemon: supervised greenlets, signals, backoff, state files and logging."""
