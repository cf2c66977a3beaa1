"""The evaluation core. Every command that decodes or scores is a view of it.

A `Model`, `Questions` and sampler settings give answers, which an `AnswerStore` keeps one by one. Grades are never
read back: `evaluate` computes them from the answers each time, and returns them as `Results`.
"""
