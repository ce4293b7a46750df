"""From the conversations of an optimizer step to the passes that compute it. Numpy only."""
