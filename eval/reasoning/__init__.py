"""Scores on the reasoning tasks: of saved generations, and of models."""
