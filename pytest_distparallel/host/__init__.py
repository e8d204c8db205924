"""The process that starts, reaps and kills ranks, and relays their messages."""
