"""One file per algorithm: its rule, then its factories with the equations."""
