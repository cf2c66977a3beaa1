"""`loop.Sampler` is the only sampler. It predicts, scores, chooses and commits; the other files are its parts."""
