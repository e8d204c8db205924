"""Observes a rank's communication, and says what it waits for."""
