"""Steps to token ids, loss masks and prefix trees."""
