"""What every daemon needs: supervised greenlets, signals, threads, state files and logging."""
