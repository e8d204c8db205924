"""Watches the processes of any launcher, which stays in charge of starting and ending them.

A process that inherits one environment variable gets a trigger as it imports torch (trigger.py).
When it makes a default group, it tracks its calls as a rank does (member.py), and reports them to a
watcher (watcher.py). That runs beside pytest (service.py), or is `distparallel run` (command.py).
"""
