"""What the processes of a run share: messages, calls, stacks and signals."""
