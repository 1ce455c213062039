"""When a message may be pasted, its text, and the evidence of its delivery."""
