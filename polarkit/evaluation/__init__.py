"""From predictions to the official scores, their intervals, and submissions."""
