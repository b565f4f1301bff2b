"""The cluster view: what each host reports, and the one picture that a client makes of it."""
