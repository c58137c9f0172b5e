"""The agent loop, without I/O: `fold` applies an event to a run, `decide` says what comes next."""
