"""What sweeps, diagnoses and studies share: the models, the questions, the answers and their intervals."""
