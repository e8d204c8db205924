"""Every collective and point-to-point call, against values worked out locally."""
