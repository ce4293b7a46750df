"""Images and audio in training: the processor, the towers, and the memory and files that they need."""
