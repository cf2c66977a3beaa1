"""Tasks: a prompt, an answer parser and a grader, one file each."""
