"""`gemma4-ft check`: prove the trainer on this machine, with random weights at the published widths."""
