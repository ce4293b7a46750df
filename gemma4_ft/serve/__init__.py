"""After training: generate, evaluate, chat and export."""
