"""carrylens: find, test and repair the attention heads that carry digits in a language model's addition.

The public names are listed in `__init__.pyi`. Each is imported when it is first used, since torch is slow to load.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
