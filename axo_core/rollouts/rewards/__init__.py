"""Finds the reward functions, shows them the episodes, and checks what they return."""
