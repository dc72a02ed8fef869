"""Jobs as state machines: events in, actions out. No clock, no I/O, no arrays."""
