"""Deterministic simulation of the real coordinator, from its handlers to its tmux commands.

The clock, the log, the network, tmux and the agents are fakes. One seed determines a whole run,
including the faults that are injected into it.
"""
