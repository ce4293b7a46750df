"""Gemma 4 training data and LoRA training.

The public names are listed in `__init__.pyi`. Each loads on first use, so data work never waits for torch.
"""

from lazy_loader import attach_stub

__getattr__, __dir__, __all__ = attach_stub(__name__, __file__)
