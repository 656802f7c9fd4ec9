"""Threads, tasks and forks: what every part that works in the background stands on."""
