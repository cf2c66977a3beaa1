"""The one sampler. `loop.Sampler` predicts, scores, chooses and commits; the other files are its parts."""
