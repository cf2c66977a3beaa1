"""What past releases promised, as data that they made and tests of today's code against it.

Each release has a folder, written by freeze.py. Never rewrite one to make a test pass: users hold such files.
"""
