"""What to train: the recipe, its sources, the held-out split, the cache of trees and the run folder. No torch."""
