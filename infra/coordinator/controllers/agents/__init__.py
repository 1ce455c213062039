"""The controller of one agent's pane, and its parts.

`AgentController` carries out effects. Its `PaneDriver` holds all that differs between a worker's
pane and a leader's. `EvidenceRecorder` stores evidence of delivery, and `build_observation` turns a
capture into the input of the domain's decisions. They share one `AgentContext`.
"""
