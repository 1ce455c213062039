"""Functions that apply events to the state, by feature. See `registry` for how they are called."""
