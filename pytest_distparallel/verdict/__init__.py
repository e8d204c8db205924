"""The decisions about a test. Pure: no pytest, no torch, no process and no clock."""
