"""What crosses a process boundary: messages, stacks, variables and signals."""
