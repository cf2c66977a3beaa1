"""`bench`: our code beside plain implementations of the published algorithms."""
