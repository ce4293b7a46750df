"""One module for each kind of file. Each yields records, and knows nothing of conversations."""
