"""Files that past releases stored, and tests that they open whole. Never rewrite one to make a test pass.

0.1.0/ was written by commit 5e1eb30, and c64fa0d/ by that commit. In each:

- files/ is the working folder. Absolute paths were made relative, and the checkpoints' checksums follow. Locks,
  figures and HTML pages were left out, and the export keeps only the tensors that differ from its base's.
- runs.json has each run's command, the step at which it was stopped, and the losses of an unbroken run.
- final-adapters/ has the weights of the unbroken runs.
- stores.json has the command behind each other folder.
"""
