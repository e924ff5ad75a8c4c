"""All that knows a digit. Nothing above it needs it to patch, study or report a task.

The names with which an experiment measures and draws sums are listed in `__init__.pyi`. Those that measure load torch,
so an experiment calls them as `addition.first_digits`, and its page is written without it.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
