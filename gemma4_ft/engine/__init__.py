"""From prefix trees to log-probabilities and gradients."""
