"""What release 0.1.0 (commit 52f437c) stored and documented, opened and run by the code that is checked out.

A failure here means that an upgrade would lose a user's data or break their program. Fix the code, and never make the
fixtures again. These tests use only documented interfaces and `tests.support`. `make.py` shows what each fixture holds.
"""
