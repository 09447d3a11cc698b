"""From members' probabilities to calibrated probabilities and decisions."""
